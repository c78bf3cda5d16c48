"""Distillation losses as pure array functions. Importing them loads only JAX and chex.

The class axis C is last, any batch axes `...` may lead, and only `mean_linear_kl_loss` reduces over
them. Losses are computed in at least float32, and every number but a size may be traced. `labels`
are class indices or rows of class weights; an index outside the classes gives NaN. Where the mask
`where` is false, a row gives 0 and a zero gradient, whatever it holds. Zero probabilities and
`-inf` logits are exact: there is no epsilon. Nothing stops the teacher's gradient.
"""

from kdjax.losses._amalgamation import amalgamate, teacher_trust, uhc_loss
from kdjax.losses._classic import (
    decoupled_kd_loss,
    dist_loss,
    kl_loss,
    standardised_kd_loss,
    top_k_smooth,
)
from kdjax.losses._dkdhtl import (
    consistency_score,
    distillation_loss,
    dynamic_kd_loss,
    dynamic_weights,
    label_loss,
    soften,
)
from kdjax.losses._linear import linear_kl_loss, linear_top_k_kl_loss, mean_linear_kl_loss
from kdjax.losses._logits import js_loss, logit_kl_loss, top_k_kl_loss
from kdjax.losses._sampling import sample_targets

__all__ = [
    "amalgamate",
    "consistency_score",
    "decoupled_kd_loss",
    "dist_loss",
    "distillation_loss",
    "dynamic_kd_loss",
    "dynamic_weights",
    "js_loss",
    "kl_loss",
    "label_loss",
    "linear_kl_loss",
    "linear_top_k_kl_loss",
    "logit_kl_loss",
    "mean_linear_kl_loss",
    "sample_targets",
    "soften",
    "standardised_kd_loss",
    "teacher_trust",
    "top_k_kl_loss",
    "top_k_smooth",
    "uhc_loss",
]
