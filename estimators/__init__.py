"""Estimator model functions, the interface of a task, and the loop that trains any of them."""

from gradwire.lazy import exports

__all__, __getattr__ = exports(
    __name__,
    {
        ".classifier.model_fn": ["classifier_model_fn"],
        ".flow.model_fn": ["flow_model_fn"],
        ".ncf.model_fn": ["ncf_model_fn", "ncf_model_ops"],
        ".params": ["Setting"],
        ".task": ["Chart", "Choice", "Evaluation", "Picture", "Task", "TaskData", "TrainedModel"],
        ".train_op": ["TrainStep", "minimize", "train_step"],
        ".unet.model_fn": ["UNet_v1"],
    },
)
