"""What parameters buy: five models of the same 16 bits, the centres of scikit-learn's handwritten digits."""

import sys

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fewbits as fb

X, held_out = train_test_split(load_digits().images[:, 2:6, 2:6] > 7, random_state=0)
models = {
    "chain": fb.BayesNet("chain"),
    "FVSBN": fb.FVSBN(),
    "NADE": fb.NADE(hidden=64),
    "MADE": fb.MADE(hidden=(256,)),
    "full table": fb.ChainRuleTable(),
}
figure = Figure(figsize=(6.4, 3.6), layout="constrained")
axes = figure.add_subplot(
    xscale="log", xlabel="parameters", ylabel="held-out nats an image", xmargin=0.15, ymargin=0.15
)
for name, model in models.items():
    loss = -model.set_params(random_state=0).fit(X).score(held_out)
    print(f"{name:<11}{model.n_parameters_:>7,} parameters{loss:>7.2f} nats")
    axes.plot(model.n_parameters_, loss, "o", color="C1")
    axes.annotate(name, (model.n_parameters_, loss), (0, 7), textcoords="offset points", ha="center")
figure.savefig(sys.argv[1] if sys.argv[1:] else "parameters.png", dpi=80)

for n, d in (16, 64), (784, 500):
    shared, separate = 2 * n * d + n, n * (n - 1) // 2 * d + 2 * n * d + n
    print(f"{n} bits, {d} hidden: NADE has {shared:,} parameters, and a network for each bit would have {separate:,}")
