"""Tells from their names which tensors only training needs. In doubt, a tensor is the actor's."""

import re
from collections import defaultdict
from collections.abc import Collection

from edge_pulse_cloud.checkpoints.contents import Tensors

# Each pattern is matched against one whole part of a name, less its leading underscores.
_ALWAYS = {
    "optimiser": r"(\w+_)?(optim|optimi[sz]ers?)(_\w+)?|opt_state|(lr_)?schedulers?(_state\w*)?",
    "critic": (
        r"(?!(\w+_)?(actor|policy|shared))(\w+_)?critics?\d*(_\w+)?|(target_)?qf\d*(_target)?"
        r"|value_(mean_std|preprocessor)"  # rl_games, skrl
        r"|assymetric_vf_nets|central_val_stats|reward_mean_std"  # rl_games, in its own spelling
    ),
    "target network": (
        r"target_(actor|policy|q_?net|q?value_net)(work|_network)?(_params|_state_dict)?"
        r"|(actor|policy|q_net)_target|(actor|model)_old"
    ),
    "random state": r"(\w+_)?(rng|random)_states?",
}
# Attention and duelling Q-networks have a value too, and act with it.
_VALUE = re.compile(r"value_(net|head|function|branch(_separate)?)")
_ACTS_WITH_VALUE = re.compile(
    r"(\w+_)?(k|qk|keys?|query|queries|adv|advantages?)\d*"
    r"(_(net|head|function|proj|layer|module|branch|stream|fc|mlp)\d*)?"
)
# These are a critic's only beside an actor. Without one, a Q-network is the policy.
_ACTOR = re.compile(
    r"(?!att(n|ention)_)(\w+_)?(actor|policy|pi|logits)(_\w+)?|(action|mean)_(net|head|model|layer)"
)
# A mean is an actor's, unless it is an autoencoder's.
_MEAN, _LATENT = re.compile(r"(\w+_)?mu(_\w+)?"), re.compile(r"(\w+_)?(log_?)?var(_\w+)?")
_BESIDE_AN_ACTOR = re.compile(
    r"(target_|twin_)*(q?value|vf|qf|q_?net|q(?=\d))(work)?_?\d*"
    r"(_(network|net|layer|mlp|model|module|fn|twin|features_extractor|params|state_dict|target))*"
    r"|(target_)?qf(_twin)?_encoder|c_rnn|c_layer_norm|discriminator"
)
_BESIDE_PI = ("q", "v")  # Spinning Up's; elsewhere they may be positions and velocities


def training_roles(tensors: Tensors) -> dict[str, str]:
    """What each tensor is for, of those that only training needs."""
    roles = dict(tensors.roles)
    paths = {name: re.split("[./,]", name.lower()) for name in tensors if name not in roles}
    pending = [(0, list(paths))]
    while pending:
        depth, names = pending.pop()
        children, modules = defaultdict(list), set()
        for name in names:
            children[part := paths[name][depth].lstrip("_")].append(name)
            if len(paths[name]) > depth + 1:
                modules.add(part)
        critics = _critics_among(modules, children)
        for part, members in children.items():
            always = (role for role, pattern in _ALWAYS.items() if re.fullmatch(pattern, part))
            if role := "critic" if part in critics else next(always, None):
                roles |= dict.fromkeys(members, role)
            elif part in modules:
                pending.append((depth + 1, [n for n in members if len(paths[n]) > depth + 1]))
    return roles


def _critics_among(modules: set[str], siblings: Collection[str]) -> set[str]:
    if any(map(_ACTS_WITH_VALUE.fullmatch, siblings)):
        return set()
    critics = set(filter(_VALUE.fullmatch, siblings))
    has_mean = any(map(_MEAN.fullmatch, modules)) and not any(map(_LATENT.fullmatch, modules))
    if has_mean or any(map(_ACTOR.fullmatch, modules)):
        critics.update(filter(_BESIDE_AN_ACTOR.fullmatch, modules))
    return critics | (modules.intersection(_BESIDE_PI) if "pi" in modules else set())
