# `edge-pulse agent`, without torch. Build from the repository's root:
#   docker build -f device/Dockerfile .
# This image has a compiler, for the native codec.
FROM python:3.11-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
RUN python -m venv /venv
WORKDIR /source
COPY . .
# `sims` adds MuJoCo, for `--robot gym:ID`.
ARG EXTRAS=
RUN /venv/bin/pip install ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim-bookworm
COPY --from=build /venv /venv
RUN useradd --uid 1000 edge-pulse
ENV PATH=/venv/bin:$PATH PYTHONUNBUFFERED=1 MUJOCO_GL=disable HOME=/tmp
USER 1000:1000
WORKDIR /tmp
ENTRYPOINT ["edge-pulse"]
CMD ["agent", "--help"]
