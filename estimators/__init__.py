"""The built-in models, and the names that a user's own model imports."""

from gradwire.lazy import exports

__all__, __getattr__ = exports(
    __name__,
    {
        ".classifier.model_fn": ["classifier_model_fn"],
        ".flow.model_fn": ["flow_model_fn"],
        ".ncf.model_fn": ["ncf_model_fn", "ncf_model_ops"],
        "..training.params": ["Setting"],
        "..training.task": [
            "Chart",
            "Choice",
            "Evaluation",
            "Picture",
            "Task",
            "TaskData",
            "TrainedModel",
        ],
        "..training.train_op": ["TrainStep", "minimize", "train_step"],
        ".unet.model_fn": ["UNet_v1"],
    },
)
