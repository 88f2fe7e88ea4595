"""Random sizes for the corners table."""

import math
import random

from fastlm.bench.case import Setting


class Draw(random.Random):
    """The same numbers in every process that has this seed, dtype and name."""

    def __init__(self, setting: Setting, name: str) -> None:
        super().__init__(f"{setting.seed} {setting.dtype} {name}")
        self.setting = setting

    def size(self, most: float, least: int = 1) -> int:
        """Each order of magnitude is as likely as the others."""
        most = max(least, self.setting.size(int(most), 12))
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def rows(self, widest: int = 200_000) -> tuple[int, int]:
        width = self.size(widest, 3)
        return self.size(4e7 / width), width
