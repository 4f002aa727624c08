"""The finished groups of a batch that is still being generated, as far as it is certain which update they are in."""

from slurm_rl.config import Config
from slurm_rl.types import Episode, Group


class Arrivals:
    def __init__(self, config: Config) -> None:
        # By each prompt's place in the data: None while it runs, and no episodes if dynamic sampling drops it.
        self.groups: dict[int, Group | None] = {}
        self.advantage_scale = 1.0  # the factor that their advantages lack, once the batch is complete
        self._wanted, self._size = config.rollout.prompts_per_step, config.rollout.samples_per_prompt
        self._batch_size, self._drops = config.batch_size, bool(config.algorithm.dynamic_sampling)
        self._sorted = set[int]()  # the groups that are in `_waiting`, or have been
        self._waiting: list[list[Episode]] = [[] for _ in range(config.episodes_per_step // config.batch_size)]

    def waiting(self) -> list[list[Episode]]:
        """For each update, the episodes that have not been taken."""
        earliest = latest = 0  # a group's place in the batch, if all running groups before it are dropped, or none
        for position, group in self.groups.items():
            if latest == self._wanted:
                break
            if group and position not in self._sorted and self._updates(earliest) == self._updates(latest):
                self._sorted.add(position)
                for update, episode in zip(self._updates(latest), group, strict=True):
                    self._waiting[update].append(episode)
            earliest += bool(group) or (group is None and not self._drops)
            latest += group != []
        return self._waiting

    def take(self, update: int, count: int) -> list[Episode]:
        taken, self._waiting[update] = self._waiting[update][:count], self._waiting[update][count:]
        return taken

    def _updates(self, place: int) -> list[int]:
        """The update of each episode of the group at this place in the batch."""
        return [at // self._batch_size for at in range(place * self._size, (place + 1) * self._size)]
