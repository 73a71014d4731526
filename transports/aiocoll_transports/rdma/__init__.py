"""The link over InfiniBand and RoCE. Only `verbs` imports pyverbs, and only on use."""
