"""What a finished job's waiting says about its split."""

from typing import Optional

from gradwire.pipelines.layout import Split

_NOTICEABLE_WAIT = 0.05


def input_advice(
    wait_share: Optional[float], split: Split, has_pipeline: bool = True
) -> Optional[str]:
    """None where there is nothing to change."""
    if wait_share is None:
        return None
    dedicated = split.ranks - split.compute_ranks
    if wait_share < _NOTICEABLE_WAIT:
        if not dedicated:
            return None
        return (
            f"The job did not wait for input, so its {dedicated} dedicated preprocessor(s) may be "
            f"more than it needs. Try --preprocessors {dedicated - 1}; `tune` measures each split."
        )
    waited = f"The job waited for input for {wait_share:.0%} of its time."
    if not has_pipeline:
        return (
            f"{waited} In input_fn, give map a num_parallel_calls, or cache what it makes. For "
            "preprocessing ranks, see docs/tasks.md."
        )
    if dedicated:
        enough = max(dedicated + 1, round(dedicated / max(0.1, 1 - wait_share)))
        remedy = f"Try --preprocessors {enough} --np {split.compute_ranks + enough}"
    elif split.is_ensemble and not split.preprocessors:
        remedy = "Try --pipeline all_shared, which loads each example once for all members"
    elif 0 < split.preprocessors < split.ranks:
        remedy = f"Try --preprocessors {split.ranks} --also-compute"
    else:
        remedy = f"If more cores are at hand, add --preprocessors 1 --np {split.ranks + 1}"
    return f"{waited} {remedy}; `tune` measures each split."
