"""CSF-UDA and its image synthesis."""

from sfda.methods.csf.method import METHOD as METHOD
