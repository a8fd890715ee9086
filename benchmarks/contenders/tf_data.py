"""tf.data, which cannot read Parquet: pyarrow shuffles each file, and tf.data cuts the batches."""

import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf


def prepare(workload):
    def files():
        rng = np.random.default_rng()
        for path in rng.permutation(workload.files):
            table = pq.ParquetFile(str(path)).read()
            table = table.take(rng.permutation(len(table)))
            columns = {name: table[name].to_numpy() for name in table.column_names}
            label = columns.pop("label")
            yield columns, label

    signature = tf.nest.map_structure(lambda a: tf.TensorSpec([None], a.dtype), next(files()))
    data = tf.data.Dataset.from_generator(files, output_signature=signature)
    return data.prefetch(1).rebatch(workload.batch_size).prefetch(tf.data.AUTOTUNE).__iter__
