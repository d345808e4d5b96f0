"""Flow++ and its layers, from which a `flow_constructor` can build another flow."""

from gradwire.lazy import exports

__all__, __getattr__ = exports(
    __name__,
    {
        ".base": ["Compose", "Flow", "Inverse", "VarConfig"],
        ".coupling": ["MixLogisticAttnCoupling"],
        ".elementwise": ["ImgProc", "Norm", "Pointwise", "Sigmoid"],
        ".flowpp": ["Architecture", "Dequantizer", "construct"],
        ".rearranging": ["ChannelSplit", "CheckerboardSplit", "SpaceToDepth", "TupleFlip"],
    },
)
