"""What a launch resolved for its job, as run.json holds it."""

from dataclasses import dataclass, field

POLICY = "policy"


@dataclass(frozen=True)
class Inputs:
    """The model and the data as local paths, so that compute nodes need no network."""

    model: str
    data: list[str]
    model_digest: str
    train_digest: str
    hosted: dict[str, str] = field(default_factory=dict)  # the folders of `Config.hosted`
    # The models that have yet to be exported from another run, by POLICY or their key in `hosted`. Until then, the
    # folder above is that of the model with which the other run began.
    pending: dict[str, str] = field(default_factory=dict)
    after: str | None = None  # the run that has to finish first
    draft: str | None = None  # the folder of `generator.draft.name`

    @property
    def paths(self) -> list[str]:
        """What the job reads outside its run directory, and a container must therefore see."""
        return [self.model, *self.hosted.values(), *filter(None, [self.draft]), *self.data]
