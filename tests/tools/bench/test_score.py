from woodstar.tools.bench import score


def test_the_summary_compares_medians_and_loglikelihoods():
    def runs(values, *seconds):
        return [score.Run(score.Evaluation(each, 0.5, values), 90, 30, 0) for each in seconds]

    summary = score.summary({"on": runs([-1, -2], 1, 2, 9), "off": runs([-1, -2.25], 7)})
    assert "3.50x" in summary and summary.endswith("differ by at most 0.25.")


def test_a_missing_harness_is_named_before_the_model_is_looked_for(woodstar):
    assert "lm-eval[api]" in woodstar("bench", "score", "none", "--lm-eval", "no-such").error
