import functools, jax
from accgraal_jax import inputs, binding
from accgraal_jax.layout import Layout
from accgraal_jax.solver.setup import *
from accgraal_jax.solver.solution import *
def minimize(fun,x0,args=(),*,tol=None,gtol=None,max_steps=10000,variant="one_call",metric="auto",memory=None,bounds=None,prox=None,history=False):
    bounds,prox=binding.normalise(bounds,prox)
    arrays,rest=inputs.partition(Call(x0,args,bounds,prox,tol,gtol,float(max_steps)))
    return _solve(Settings(inputs.Static(fun),False,variant,metric,memory,max_steps if history else None),rest,arrays)
@functools.partial(jax.jit,static_argnums=(0,1))
def _solve(settings,rest,arrays):
    call=inputs.combine(arrays,rest); loop=build_loop(settings,call)
    run=loop.finish(loop.start(settings.history and History.blank(settings.history,loop.tol.dtype))); b=run.state.method.best; L=Layout(call.x0,"x0")
    return Solution(x=L.unpack(b.x),value=b.value,grad=b.grad,aux=None,status=run.state.status,num_steps=run.steps,num_evals=run.evals,num_hvps=run.products,state=run.state,history=run.history)
