# `edge-pulse train` and `edge-pulse serve`. Build from the repository's root:
#   docker build -f cloud/Dockerfile .
# This image has a compiler, for the native codec.
FROM python:3.11-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
RUN python -m venv /venv
WORKDIR /source
COPY constraints.txt ./
# cpu, or a CUDA build such as cu130. It comes first so that a source change keeps this layer.
# Only torch comes from its own index, which may lack the pinned versions of its dependencies.
ARG TORCH_BUILD=cpu
RUN /venv/bin/pip install --no-deps torch --index-url "https://download.pytorch.org/whl/${TORCH_BUILD}" \
    && /venv/bin/pip install torch
COPY . .
RUN /venv/bin/pip install ".[cloud]"

FROM python:3.11-slim-bookworm
COPY --from=build /venv /venv
RUN useradd --uid 1000 edge-pulse
# torch looks up a user name and a home, which an overriding `--user` may not have.
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1 MUJOCO_GL=disable USER=edge-pulse HOME=/tmp
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["edge-pulse"]
CMD ["--help"]
