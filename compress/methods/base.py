from compress.methods import Options
from compress.methods.editor import Editor as Surgery

__all__ = ["Options", "Surgery"]
