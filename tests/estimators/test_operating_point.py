import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from skimage.morphology import remove_small_objects

from gradwire.estimators.unet.operating_point import OperatingPoint, best_point, score_points


def serpentine(side):
    """One region whose pixels are as far apart as any can be."""
    picture = np.zeros((side, side), np.float32)
    picture[::2] = picture[1::4, -1] = picture[3::4, 0] = 1
    return picture


@pytest.mark.parametrize("point", [(0.5, 1), (0.6, 2), (0.55, 9), (0.62, 150), (0.5, 2000)])
def test_numpy_and_the_graph_flag_what_scikit_image_keeps(point):
    point, random = OperatingPoint(*point), np.random.RandomState(0)
    batches = [random.rand(3, *random.randint(1, 50, 2)).astype(np.float32) for _ in range(15)]
    batches += [serpentine(63)[None], serpentine(63).T[None, ::-1], np.zeros((2, 5, 5), np.float32)]
    with tf.Graph().as_default(), tf.Session() as session:
        fed = tf.placeholder(tf.float32, [None] * 3)
        flagged = point.flagged_in_graph(fed)
        for batch in batches:
            kept = [remove_small_objects(one > point.threshold, point.min_area, 2) for one in batch]
            np.testing.assert_array_equal([point.flagged(one) for one in batch], kept)
            np.testing.assert_array_equal(session.run(flagged, {fed: batch}), kept)


def test_the_search_removes_specks_and_haze_but_keeps_the_defect():
    true = np.zeros((60, 60), bool)
    true[5:20, 5:20] = True
    clean = np.zeros(true.shape, np.float32)
    clean[30:, :30], clean[50:53, 50:53] = 0.55, 1
    images = [(np.maximum(clean, 0.92 * true), true), (clean, np.zeros_like(true))]
    point = best_point([score_points(*image) for image in images])
    assert np.array_equal(point.flagged(images[0][0]), true) and not point.flagged(clean).any()
