from localecb.testing import RankerContract


class TestAffinity(RankerContract):
    ranker_name = "affinity"
