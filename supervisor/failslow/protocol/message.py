"""What all messages have in common."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, PlainSerializer

from failslow.topology.layout import Topology

StoredTopology = Annotated[Topology, PlainSerializer(Topology.as_layout)]
"""A topology in a stored file or in `status`."""


class Message(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_bytes="base64",
        val_json_bytes="base64",
        ser_json_inf_nan="constants",
    )
