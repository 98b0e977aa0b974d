"""D-MCD and its pairs of classifier heads."""

from sfda.methods.dmcd.method import METHOD as METHOD
