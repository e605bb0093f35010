import numpy as np
import pandas as pd
import pytest

import fewbits as fb

Y = np.random.default_rng(0).integers(3, size=300)
X = np.eye(3, dtype=int)[Y]


def fitted(labels, **more):
    return fb.NADE(16, max_epochs=40, random_state=0).fit(X, labels=labels, **more)


@pytest.mark.parametrize(
    "labels",
    [Y * 10 - 5, Y.astype(float), Y[:, None], Y == 1, pd.Series(Y).astype(str).astype("category"), Y.tolist()],
    ids=["numbers", "floats", "column", "booleans", "categories", "list"],
)
def test_labels_come_back_as_they_were_given(labels, tmp_path):
    fitted(labels).save(tmp_path / "m")
    assert fb.load(tmp_path / "m").predict(X).tolist() == np.ravel(labels).tolist()


@pytest.mark.parametrize(
    ("labels", "more", "message"),
    [
        (Y[:-1], {}, "there are 300 items"),
        (np.where(Y == 2, np.nan, Y), {}, "item 0 of labels is nan"),
        (Y + 0.5, {}, "whole number or a word"),
        (["a", 1] * 150, {}, "mixes numbers and words"),
        (0 * Y, {}, "2 to 1,000 classes"),
        (Y, {"X_valid": X}, "valid_labels is needed"),
        (Y, {"X_valid": X, "valid_labels": Y + 1}, "valid_labels has 3"),
    ],
)
def test_bad_labels_are_refused(labels, more, message):
    with pytest.raises(fb.InputError, match=message):
        fitted(labels, **more)


def test_a_fit_without_labels_forgets_them():
    model = fitted(Y, X_valid=X[:50], valid_labels=Y[:50])
    assert model.score(X, labels=Y) > model.score(X) + 0.8
    model.fit(X, Y)  # scikit-learn's pipelines pass their y to every step
    for call in lambda: model.predict(X), lambda: model.sample(2, labels=1), lambda: model.score(X, labels=Y):
        with pytest.raises(fb.InputError, match="fitted without labels"):
            call()


def test_any_order_conditionals_need_no_label():
    model = fb.MADE(32, order="any", max_epochs=150, random_state=0).fit(X, labels=Y)
    np.testing.assert_allclose(model.conditionals([[np.nan, 0, 0], [np.nan, 1, 0]])[:, 0, 1], [1, 0], atol=0.2)
