from itertools import pairwise
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewbits.training import streams


@given(st.integers(1, 300), st.integers(1, 20), st.integers(1, 400))
def test_an_epoch_visits_every_row_once(n_rows, n_batches, longest):
    with mock.patch.object(streams, "LONGEST_SHUFFLE", longest):
        batch = streams.shuffled_indices(n_rows, seed=1, epoch=2)
    cuts = np.arange(n_batches + 1) * n_rows // n_batches
    assert sorted(np.concatenate([batch(*bounds) for bounds in pairwise(cuts)])) == list(range(n_rows))
