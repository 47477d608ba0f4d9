"""briskrl.SavedRun, for a checkout that isn't installed."""

from tools.policy.evaluate import SavedRun as SavedRun
