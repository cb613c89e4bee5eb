"""The threads of one run. Halide's pool starts them once, and they spin between kernels, where it would lock.

The first member leads: it calls the kernels, and offers the tasks of each parallel loop to the others. It takes any
that they leave, so a member that is late, or that never gets a core, holds nothing up. Nothing spins between runs.
"""

from compress.machine_code import assemble
from compress.runtimes.native.targets import Target

RUN = "native_run_team"  # of the steps' function, the number of threads, and the four addresses that the steps take
_PAUSES = {"x86": ("llvm.x86.sse2.pause", "", ""), "arm": ("llvm.aarch64.hint", "i32", "i32 1")}
_SOURCE = """
target triple = "{triple}"

; Unclaimed tasks, unfinished ones, the first task's number, 1 while the run lasts, the loop's body and its closure,
; the steps' function, and its addresses.
%Team = type {{ i32, i32, i32, i32, ptr, ptr, ptr, [4 x ptr] }}

declare i32 @halide_do_par_for(ptr, ptr, i32, i32, ptr)
declare i32 @sched_yield()
declare void @{pause}({pause_type})

; Takes tasks until the counter at %until is zero. Now and then it lets a thread that has no core have this one.
define internal void @help(ptr %team, ptr %until) {{
start:
  %unfinished = getelementptr %Team, ptr %team, i32 0, i32 1
  %first.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %body.at = getelementptr %Team, ptr %team, i32 0, i32 4
  %closure.at = getelementptr %Team, ptr %team, i32 0, i32 5
  br label %look
look:
  %spins = phi i8 [0, %start], [%spins, %claim], [0, %work], [%more, %wait], [0, %yield]
  %unclaimed = load atomic i32, ptr %team monotonic, align 4
  %any = icmp sgt i32 %unclaimed, 0
  br i1 %any, label %claim, label %idle
claim:
  %fewer = sub i32 %unclaimed, 1
  %swap = cmpxchg ptr %team, i32 %unclaimed, i32 %fewer acquire monotonic
  %won = extractvalue {{ i32, i1 }} %swap, 1
  br i1 %won, label %work, label %look
work:
  %first = load i32, ptr %first.at
  %body = load ptr, ptr %body.at
  %closure = load ptr, ptr %closure.at
  %task = add i32 %first, %unclaimed
  call i32 %body(ptr %team, i32 %task, ptr %closure)
  atomicrmw sub ptr %unfinished, i32 1 release
  br label %look
idle:
  %left = load atomic i32, ptr %until acquire, align 4
  %over = icmp eq i32 %left, 0
  br i1 %over, label %done, label %wait
wait:
  call void @{pause}({pause_argument})
  %more = add i8 %spins, 1
  %long = icmp eq i8 %more, 0
  br i1 %long, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}}

; A kernel's parallel loop. The leader keeps the first task, so that the same part of a map stays with the same core.
define weak hidden i32 @native_do_par_for(ptr %team, ptr %body, i32 %first, i32 %count, ptr %closure) {{
  %unfinished = getelementptr %Team, ptr %team, i32 0, i32 1
  %first.at = getelementptr %Team, ptr %team, i32 0, i32 2
  %body.at = getelementptr %Team, ptr %team, i32 0, i32 4
  %closure.at = getelementptr %Team, ptr %team, i32 0, i32 5
  %others = sub i32 %count, 1
  store i32 %first, ptr %first.at
  store ptr %body, ptr %body.at
  store ptr %closure, ptr %closure.at
  store atomic i32 %others, ptr %unfinished monotonic, align 4
  store atomic i32 %others, ptr %team release, align 4
  call i32 %body(ptr %team, i32 %first, ptr %closure)
  call void @help(ptr %team, ptr %unfinished)
  ret i32 0
}}

define internal i32 @member(ptr %context, i32 %number, ptr %team) {{
  %running = getelementptr %Team, ptr %team, i32 0, i32 3
  %leads = icmp eq i32 %number, 0
  br i1 %leads, label %lead, label %follow
lead:
  %whole = load %Team, ptr %team
  %steps = extractvalue %Team %whole, 6
  %input = extractvalue %Team %whole, 7, 0
  %output = extractvalue %Team %whole, 7, 1
  %weights = extractvalue %Team %whole, 7, 2
  %arena = extractvalue %Team %whole, 7, 3
  call void %steps(ptr %input, ptr %output, ptr %weights, ptr %arena, ptr %team)
  store atomic i32 0, ptr %running release, align 4
  ret i32 0
follow:
  call void @help(ptr %team, ptr %running)
  ret i32 0
}}

define weak hidden void @{run}(ptr %steps, i32 %threads, ptr %input, ptr %output, ptr %weights, ptr %arena) {{
  %team = alloca %Team, align 128
  %running = insertvalue %Team zeroinitializer, i32 1, 3
  %with.steps = insertvalue %Team %running, ptr %steps, 6
  %with.input = insertvalue %Team %with.steps, ptr %input, 7, 0
  %with.output = insertvalue %Team %with.input, ptr %output, 7, 1
  %with.weights = insertvalue %Team %with.output, ptr %weights, 7, 2
  %whole = insertvalue %Team %with.weights, ptr %arena, 7, 3
  store %Team %whole, ptr %team
  call i32 @halide_do_par_for(ptr null, ptr @member, i32 0, i32 %threads, ptr %team)
  ret void
}}
"""


def team_object(target: Target) -> bytes:
    pause, pause_type, pause_argument = _PAUSES[target.architecture]
    fields = {"pause": pause, "pause_type": pause_type, "pause_argument": pause_argument}
    return assemble(_SOURCE.format(triple=target.llvm_triple, run=RUN, **fields))


def joined(kernel: bytes) -> bytes:
    """Object code whose parallel loops go to the team, which is its user context. The two names are of one length."""
    return kernel.replace(b"halide_do_par_for", b"native_do_par_for")
