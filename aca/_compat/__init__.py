"""Other libraries' names and conventions, translated.

torchdiffeq  odeint and its relatives
translation  from their arguments to a solve
patch        putting them in the place of torchdiffeq's
arguments    single arguments of torchdiffeq, in our forms
conventions  where torchdiffeq's behaviour differs from that of `solve`
torch_aca    the names of torch_ACA
"""
