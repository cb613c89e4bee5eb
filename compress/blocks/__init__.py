"""The modules that replace a pointwise unit."""

from compress.blocks.ghost import Ghost, GhostPC, GhostPE
from compress.blocks.layers import Block
from compress.blocks.micro import Micro

BLOCKS: dict[str, type[Block]] = {"ghost": Ghost, "ghost-pe": GhostPE, "ghost-pc": GhostPC, "micro": Micro}
