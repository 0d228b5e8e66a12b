"""How a demo that types commands prints its outcome."""

import json
import sys


def show(outcome, checks, summary, as_json):
    """Print it, and return the exit status.

    :param checks: by the problem, whether all is well.
    """
    steps = outcome['steps']
    checks = {'a command failed': not any(s['status'] for s in steps)} | checks
    problems = [problem for problem, holds in checks.items() if not holds]
    if as_json:
        verdict = {'ok': not problems, **outcome, 'mismatches': problems}
        print(json.dumps(verdict, indent=2))
    else:
        for step in steps:
            print(f'{step.get("host", "")}$ {step["command"]}')
            print(step['output'])
        if not problems:
            print(summary)
    for problem in problems:
        print(f'Mismatch: {problem}', file=sys.stderr)
    return 1 if problems else 0
