"""The workflow's folder as a package. It is a file so that `multiprocessing` children find it."""

import os

__path__ = [os.environ["LEVADA_FOLDER"], os.path.join(os.environ["LEVADA_FOLDER"], "src")]
