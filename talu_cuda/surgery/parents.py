"""The constructor in the pickles of fused modules. Never move or rename this file."""

from .._fusion.binding import new_fused as new_fused
