def publish(runs, options):
    print(
        runs.groupby(["table", "setting", "variant", "method", "metric"], sort=False)["value"]
        .agg(["mean", "std"])
        .round(4)
        .to_string()
    )
