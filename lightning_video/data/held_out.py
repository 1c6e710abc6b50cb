"""Which chunks of your own footage are kept for validation."""

from collections import Counter

from lightning_video.data.clips import Item, Splits

MOST_HELD_OUT = 64  # chunks; each costs time at every validation


def hold_out(items: list[Item], share: float) -> Splits:
    """Hold out the last chunks of clips, one from each in turn, so that none is in a training sample's history.

    If that gives too few, clips of one chunk are held out whole, but never the last of a bucket.
    Copies of a clip count as one, so that none trains on what another holds out.
    """
    copies: dict[str, list[Item]] = {}
    for item in sorted(items, key=lambda item: (item.clip.key, item.target is not None)):
        copies.setdefault(item.clip.key, []).append(item)
    kept = {key: len(same[0].chunks) for key, same in copies.items()}
    homes = {key: {(item.source, item.bucket) for item in same} for key, same in copies.items()}
    left = Counter(home for each in homes.values() for home in each)
    wanted = min(max(round(share * sum(kept.values())), 1), MOST_HELD_OUT) if share else 0
    validation: list[Item] = []

    def take(key: str) -> None:
        kept[key] -= 1
        validation.append(copies[key][0]._replace(chunks=range(kept[key], kept[key] + 1)))

    while len(validation) < wanted and (spare := [key for key in copies if kept[key] > 1]):
        for key in spare[: wanted - len(validation)]:
            take(key)
    for key, same in copies.items():
        if len(validation) < wanted and len(same[0].chunks) == 1 and all(left[home] > 1 for home in homes[key]):
            left.subtract(homes[key])
            take(key)
    return Splits(
        [item._replace(chunks=range(kept[item.clip.key])) for item in items if kept[item.clip.key]], validation
    )
