"""Training one of a model's two experts."""

import dataclasses

from lightning_video.core.errors import UserError
from lightning_video.core.option import option
from lightning_video.engine.role import Role


@option
class _OneExpert(Role):
    """A role that trains one expert in full. The other stays frozen, and is saved beside it."""

    expert: str = ""

    def trains(self, name: str) -> bool:
        return name.startswith(f"{self.expert}.")


def only(role: Role, expert: str) -> Role:
    if role.lora is None:
        return _OneExpert(
            **{field.name: getattr(role, field.name) for field in dataclasses.fields(role)}, expert=expert
        )
    other = "low" if expert == "high" else "high"
    if role.lora.full:
        raise UserError("lora.full would also train those layers of the other expert; remove it, or regime.experts")
    return dataclasses.replace(role, lora=dataclasses.replace(role.lora, exclude=(*role.lora.exclude, other)))
