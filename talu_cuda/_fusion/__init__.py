"""`fuse` and `fusion_report`: call-site rewriting of the methods of a model.

`rewriter` routes a method's calls and operators through a `runtime.Context`, which defers the
operations that may form one of the `patterns`. `binding` makes a module run the rewritten methods.
"""
