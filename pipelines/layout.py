"""How a job's ranks share the input work. Only the standard library is imported."""

from typing import List, NamedTuple, Optional

from gradwire.arguments import require_choice
from gradwire.errors import UsageError

ARRANGEMENTS = ("local", "all_shared", "single_bcast", "multi_bcast", "scatter")
DELIVERIES = ("shard", "replicate")


class Split(NamedTuple):
    """Preprocessors are the last ranks of the job."""

    ranks: int
    arrangement: str = "local"
    preprocessors: int = 0
    also_compute: bool = False
    delivery: str = "shard"

    @property
    def compute_ranks(self) -> int:
        return self.ranks if self.also_compute else self.ranks - self.preprocessors

    @property
    def first_preprocessor(self) -> int:
        return self.ranks - self.preprocessors

    @property
    def is_ensemble(self) -> bool:
        return self.delivery == "replicate"

    @property
    def shards(self) -> int:
        """Into how many parts a step's examples are cut."""
        return 1 if self.is_ensemble else self.compute_ranks

    def flags(self) -> List[str]:
        """The command line's words for it."""
        words = ["--np", str(self.ranks), "--pipeline", self.arrangement]
        if self.preprocessors:
            words += ["--preprocessors", str(self.preprocessors)]
        if self.also_compute:
            words.append("--also-compute")
        if self.is_ensemble:
            words += ["--delivery", "replicate"]
        return words

    def describe(self) -> str:
        if not self.preprocessors:
            return "local"
        kind = "computing" if self.also_compute else "dedicated"
        plural = "s" if self.preprocessors > 1 else ""
        return f"{self.arrangement} from {self.preprocessors} {kind} preprocessor{plural}"


def choose_split(
    ranks: int,
    arrangement: Optional[str] = None,
    preprocessors: Optional[int] = None,
    also_compute: Optional[bool] = None,
    delivery: Optional[str] = None,
) -> Split:
    """Fills in what is None, and refuses what cannot work."""
    delivery = delivery or "shard"
    require_choice("The delivery", delivery, DELIVERIES)
    if arrangement is not None:
        require_choice("The arrangement", arrangement, ARRANGEMENTS)
    if preprocessors is not None and not 0 <= preprocessors <= ranks:
        raise UsageError(
            f"A job of {ranks} rank(s) cannot have {preprocessors} preprocessor(s). They count "
            f"among the ranks: use --np {max(2, preprocessors + 1)} or fewer preprocessors."
        )
    arrangement = arrangement or _usual_arrangement(preprocessors, bool(also_compute), delivery)
    if arrangement == "local":
        if preprocessors:
            raise UsageError(
                "Under local every rank preprocesses for itself. For preprocessing ranks, use "
                "--pipeline scatter."
            )
        return Split(ranks, delivery=delivery)
    if preprocessors == 0:
        raise UsageError(f"{arrangement} needs a preprocessor. For none, use --pipeline local.")
    if preprocessors is None:
        preprocessors = ranks if arrangement == "all_shared" or also_compute else 1
    if also_compute is None:
        also_compute = arrangement == "all_shared" and preprocessors == ranks
    if preprocessors == ranks and not also_compute:
        raise UsageError(
            f"{preprocessors} dedicated preprocessor(s) leave none of the {ranks} rank(s) to "
            f"compute. Use --np {ranks + 1}, or --also-compute."
        )
    return Split(ranks, arrangement, preprocessors, also_compute, delivery)


def _usual_arrangement(preprocessors: Optional[int], also_compute: bool, delivery: str) -> str:
    if preprocessors:
        return "multi_bcast" if delivery == "replicate" else "scatter"
    is_shared = preprocessors is None and (also_compute or delivery == "replicate")
    return "all_shared" if is_shared else "local"
