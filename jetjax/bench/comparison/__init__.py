"""`jetjax bench lmdeploy`: jetjax and LMDeploy, timed in turn on one GPU."""
