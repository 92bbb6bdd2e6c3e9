import numpy as np
import pytest

from rgc_lightning import GatedSoftmax
from rgc_lightning.gated_softmax.plot import plot_filters


@pytest.mark.parametrize(("factors", "pictures"), [(None, 6), (5, 5)])
def test_the_strongest_filter_comes_first(factors, pictures, tmp_path):
    layer = GatedSoftmax(6, 2, hidden=4, factors=factors)
    strongest = layer.filters.data.view(-1, 6)[2].mul_(100)
    figure = plot_filters(layer, image_shape=(2, 3), columns=3)
    figure.savefig(tmp_path / "filters.png")
    assert len(figure.axes) == pictures
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), strongest.view(2, 3))


def test_inputs_that_are_not_square_need_a_shape():
    with pytest.raises(ValueError, match="image_shape"):
        plot_filters(GatedSoftmax(6, 2))
