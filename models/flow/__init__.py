"""Flow++ and its layers, from which a `flow_constructor` can build another flow."""

from gradwire.models.flow.base import Compose, Flow, Inverse, VarConfig
from gradwire.models.flow.coupling import MixLogisticAttnCoupling
from gradwire.models.flow.elementwise import ImgProc, Norm, Pointwise, Sigmoid
from gradwire.models.flow.flowpp import Architecture, Dequantizer, construct
from gradwire.models.flow.rearranging import (
    ChannelSplit,
    CheckerboardSplit,
    SpaceToDepth,
    TupleFlip,
)

__all__ = [
    "Architecture",
    "ChannelSplit",
    "CheckerboardSplit",
    "Compose",
    "Dequantizer",
    "Flow",
    "ImgProc",
    "Inverse",
    "MixLogisticAttnCoupling",
    "Norm",
    "Pointwise",
    "Sigmoid",
    "SpaceToDepth",
    "TupleFlip",
    "VarConfig",
    "construct",
]
