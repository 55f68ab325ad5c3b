"""A local Spark session that listens on loopback only."""

import os
import sys

from pyspark.sql import SparkSession

from peers import WORKERS


def session() -> SparkSession:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    options = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": "4g",
        "spark.python.worker.memory": "2g",
        "spark.sql.shuffle.partitions": str(4 * WORKERS),
        "spark.ui.enabled": "false",
    }
    return SparkSession.builder.master(f"local[{WORKERS}]").config(map=options).getOrCreate()
