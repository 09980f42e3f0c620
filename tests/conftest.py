def pytest_generate_tests(metafunc):
    """Runs a test that `harness.ranks` made once for each of its world sizes and backends."""
    if hasattr(metafunc.function, "jobs"):
        metafunc.parametrize("job", metafunc.function.jobs)
