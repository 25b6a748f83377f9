"""How many BatchNorm groups a batch has. They belong to the recipe, and the devices share them out."""

from common.errors import UsageError

_IMAGES_A_GROUP = 32  # the published runs: 256 images on 8 GPUs


def default_groups(batch_size: int, devices: int = 1) -> int:
    """The count that gives nearest 32 images each, or the one nearest to that which the devices can share."""
    counts = [count for count in range(2, min(batch_size // 2, 2**20) + 1) if batch_size % count == 0]
    shared = [count for count in counts if count % devices == 0]
    if not shared:
        nearest = max(4, 2 * devices, batch_size - batch_size % (2 * devices))
        where = f" on {devices} devices" if devices > 1 else ""
        raise UsageError(
            f"a batch of {batch_size} can't be split into 2 or more equal BatchNorm groups of 2 or more images"
            f"{where}: try --batch-size {nearest}"
        )
    ideal = min(counts, key=lambda count: abs(batch_size / count - _IMAGES_A_GROUP))
    return min(shared, key=lambda count: abs(count - ideal))


def check_groups(batch_size: int, groups: int, devices: int) -> None:
    if batch_size % groups or batch_size < 2 * groups:
        raise UsageError(
            f"--batch-size {batch_size} can't fill --bn-groups {groups} equally, with 2 or more images each"
        )
    if groups % devices:
        fitting = ", ".join(str(count) for count in range(1, groups + 1) if groups % count == 0)
        raise UsageError(
            f"{devices} devices can't hold --bn-groups {groups} equally: that many groups fit on {fitting}"
        )
