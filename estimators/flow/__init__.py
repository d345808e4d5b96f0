"""Flow++, a generative model of images. docs/flow.md describes the functions."""

from gradwire.lazy import exports

# Its training script's functions are jobs, which stand above the models.
__all__, __getattr__ = exports(
    __name__,
    {
        "gradwire.jobs.flow": ["decode", "encode", "evaluate", "train"],
        ".model_fn": ["flow_model_fn"],
    },
)
