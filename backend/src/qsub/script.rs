//! A job's script. It runs in three parts: once for the job, once for each node, and once for each rank.

use std::path::Path;

use sendoff_store::{Result, err};

use super::{
    client::BIN_VARIABLE,
    end::EndRecord,
    place::{LOGS_VARIABLE, MARKS_VARIABLE, Mark, NONE, PLACE_VARIABLE},
    scheduler::{Scheduler, ShellParts},
};
use crate::{Launch, script};

/// Grid Engine keeps a job that exits with this code in the queue, in its error state.
const CANNOT_START: i32 = 100;

/// The job's environment does not replace these where the scheduler has set them.
const SCHEDULERS_OWN: &str = "PBS_* | SGE_* | JOB_ID | JOB_NAME | HOSTNAME | NSLOTS | NHOSTS | NCPUS | QUEUE | CUDA_VISIBLE_DEVICES";

/// The log says when the scheduler has warned of a kill, and when that no longer holds.
const WARNED: &str = "sendoff: the scheduler has signalled the job";
const WENT_ON: &str = "sendoff: the job has gone on";

/// Whether the log's job was last being killed, which is also how a deletion looks.
pub(super) fn ends_with_a_kill(log: &str) -> bool {
    log.rfind(WARNED) > log.rfind(WENT_ON)
}

fn quoted(path: &Path) -> Result<String> {
    path.to_str()
        .map(script::quote)
        .ok_or_else(|| err!("{path:?} is not UTF-8; choose another folder"))
}

/// The line that `qsub` is given. The scheduler keeps a copy of it, and can so tell of a node that lacks the folder.
/// `is_plain_bash` is false where a login shell may read it, whose settings the script must not have.
pub(super) fn stub(launch: &Launch, is_plain_bash: bool) -> Result<String> {
    let (script, run) =
        (quoted(&launch.script)?, if is_plain_bash { "." } else { "exec /bin/bash" });
    Ok(format!("[ -r {script} ] || exit {CANNOT_START}; {run} {script}"))
}

/// `arguments` are those of `qsub`, which the script shows.
pub(super) fn render<S: Scheduler>(launch: &Launch, arguments: &[String]) -> Result<String> {
    let shown = Vec::from_iter(arguments.iter().map(|word| script::quote(word).replace('\n', " ")));
    let (parts, bin) = (S::shell(launch), S::CLIENT.find("qsub").ok());
    Ok(format!(
        "#!/bin/bash\n# It is queued by: qsub {}\n\n{}\nsendoff_script={} sendoff_logs={}\nexport {BIN_VARIABLE}={} {LOGS_VARIABLE}=$sendoff_logs\n\n{}\n{}",
        shown.join(" "),
        rank(launch)?,
        quoted(&launch.script)?,
        quoted(&launch.log_dir)?,
        quoted(bin.as_deref().and_then(Path::parent).unwrap_or(Path::new("/")))?,
        job(launch, &parts),
        node(launch, &parts)?,
    ))
}

/// Setup and teardown lines need a shell that has started in the job's environment.
fn needs_a_shell(launch: &Launch) -> bool {
    [&launch.settings.setup, &launch.settings.teardown]
        .into_iter()
        .flatten()
        .any(|it| !it.is_empty())
}

fn rank(launch: &Launch) -> Result<String> {
    if !needs_a_shell(launch) {
        return Ok(String::new());
    }
    let start = script::start(launch, &[]);
    let body =
        |launch| script::body(launch, "$sendoff_slot", &start, script::BatchSignals::Dropped);
    let mut other = launch.clone();
    let body = match other.settings.teardown.take().filter(|_| launch.settings.ranks() > 1) {
        Some(_) => format!("if ((sendoff_rank)); then\n{}exit\nfi\n{}", body(&other), body(launch)),
        None => body(launch),
    };
    Ok(format!(
        "# Each rank, in the job's environment.\nif [[ ${{1-}} == rank ]]; then\nsendoff_slot=$2 sendoff_rank=$3\nset --\ncd -- {} || exit\n{body}exit\nfi\n",
        quoted(&launch.cwd)?
    ))
}

/// The nodes that ranks start on, and the ranks on each.
fn layout(launch: &Launch) -> (u32, u32) {
    let each = launch.settings.tasks_per_node.unwrap_or(1);
    if launch.settings.is_stepless() { (1, 1) } else { (launch.settings.nodes.unwrap_or(1), each) }
}

fn job(launch: &Launch, ShellParts { id, slot, hosts, .. }: &ShellParts) -> String {
    let is_placed = !launch.settings.is_stepless()
        && (launch.settings.ranks() > 1 || launch.settings.cpus > Some(1));
    let hosts = if is_placed { format!("$({hosts})") } else { "$HOSTNAME".into() };
    format!(
        r#"# The job. An exclusive create counts its starts, which no cache on this node can get wrong.
if (($# == 0)); then
  sendoff_id={id} sendoff_start=0 sendoff_hosts={hosts} sendoff_mask=$(umask)
  sendoff_file=$sendoff_logs/$sendoff_id.log
  set -C && umask go-w
  until {{ : >"$sendoff_file"; }} 2>/dev/null; do
    [[ -e $sendoff_file ]] || exit {CANNOT_START}
    sendoff_file=$sendoff_logs/$sendoff_id.start.$((++sendoff_start))
  done
  set +C && umask "$sendoff_mask"
  printf -v sendoff_began '%(%s)T' -1
  set -- "$sendoff_id" "{slot}" "$sendoff_start" "$sendoff_began" "${{sendoff_hosts//$'\n'/,}}" 0
fi
"#
    )
}

fn node(launch: &Launch, parts: &ShellParts) -> Result<String> {
    let ShellParts { on_host, kill_signal, suspension_signal, ignored, .. } = parts;
    let (settings, (nodes, each), env_file) =
        (&launch.settings, layout(launch), quoted(&launch.env_file)?);
    let limit = settings.timeout.map_or(NONE.into(), |limit| limit.0.as_secs().to_string());
    let requeue = if settings.forbids_requeue() { NONE } else { "requeue" };
    let predecessor = launch.follows.as_ref().filter(|job| launch.after.contains(job));
    let predecessor = script::quote(predecessor.map_or(NONE, |job| &job.id));
    let [killed, suspended, to_requeue] = [Mark::Killed, Mark::Suspended, Mark::Requeue]
        .map(|mark| format!("\"${{{MARKS_VARIABLE}}}{}\"", mark.name()));
    let on_suspension = suspension_signal
        .map(|signal| format!("trap 'echo >>{suspended}' {signal}\n"))
        .unwrap_or_default();
    let ignore = ignored.iter().map(|signal| format!("  trap '' {signal}\n")).collect::<String>();
    let (signals, code_to_requeue) = ("HUP INT QUIT USR1 USR2 ALRM XCPU TERM", EndRecord::REQUEUE);
    // Only the scheduler knows the threads of a job whose shape is in its own arguments.
    let has_own_shape =
        settings.is_stepless() && settings.cpus.or(settings.tasks_per_node).is_none();
    let unset_threads = if has_own_shape { "" } else { "  unset OMP_NUM_THREADS\n" };
    let become_rank = match needs_a_shell(launch) {
        true => r#"set -- /bin/bash "$sendoff_script" rank "${sendoff_place[1]}" "$1""#.into(),
        false => format!(
            "cd -- {} || exit\n  set -- {}",
            quoted(&launch.cwd)?,
            script::start(launch, &[])
        ),
    };
    Ok(format!(
        r#"# Each node. Its arguments are the id, the slot, the start, its time, the hosts, and this one's place among them.
sendoff_place=("$@") sendoff_node=$6 sendoff_pids=()
# Grid Engine's warnings kill its own starter on another node, whose task lasts only while its output is open.
exec {{sendoff_output}}>&1 {{sendoff_errors}}>&2 >>"$sendoff_logs/$1.log" 2>&1 </dev/null || exit {CANNOT_START}
[[ -d ${{TMPDIR-}} ]] || TMPDIR=$(mktemp -d)
export {MARKS_VARIABLE}=$TMPDIR/sendoff.$$.
trap : {signals}
trap ': >{killed}; sendoff_warned=1; echo {WARNED}' {kill_signal}
(($3 == 0)) || echo {WENT_ON}
{on_suspension}
sendoff_end() {{
  local code=$1 record=$1
  ((code != {code_to_requeue} && code != {CANNOT_START})) || code=1 record=1
  [[ ! -e {to_requeue} ]] || code={code_to_requeue} record={code_to_requeue}
  if [[ -e {killed} ]]; then record=killed; elif [[ ${{sendoff_warned-}} ]]; then echo {WENT_ON}; fi
  if ((sendoff_node == 0)) && [[ $record != 0 ]]; then
    umask go-w && echo "${{sendoff_place[2]}} $record" >"$sendoff_logs/${{sendoff_place[0]}}.end"
  fi
  # The starter's exit code is then not this node's.
  if ((sendoff_node > 0 && code == 0)) && [[ -e {killed} || -e {suspended} ]]; then
    umask go-w && : >"$sendoff_logs/${{sendoff_place[0]}}.done.${{sendoff_place[2]}}.$sendoff_node"
  fi
  exit "$code"
}}

# Takes the exit code of the process that has this place among the node's.
sendoff_reap() {{
  wait "${{sendoff_pids[$1]}}" && return
  local code=$?
  [[ -e $sendoff_logs/${{sendoff_place[0]}}.done.${{sendoff_place[2]}}.$(($1 < {each} ? 0 : $1 - {each} + 1)) ]] || sendoff_end "$code"
}}

sendoff_read() {{
  local LC_ALL=C IFS=
  while read -r -d '' sendoff_entry; do sendoff_all+=("$sendoff_entry"); done
}}

# The variables come from a private file. Those that bash cannot export go through env.
sendoff_rank() {{
{ignore}  local sendoff_entry sendoff_name sendoff_all=() sendoff_others=()
  # PBS leaves a pipe of its own open, and this shell has others.
  for sendoff_entry in /proc/"$BASHPID"/fd/*; do
    sendoff_name=${{sendoff_entry##*/}}
    ((sendoff_name < 3 || sendoff_name == 255)) || exec {{sendoff_name}}>&-
  done
  sendoff_read <{env_file} || exit
  export {PLACE_VARIABLE}="${{sendoff_place[*]}} $1 {each} {limit} {requeue} "{predecessor}
{unset_threads}  for sendoff_entry in "${{sendoff_all[@]}}"; do
    sendoff_name=${{sendoff_entry%%=*}}
    case $sendoff_name in
      '' | [0-9]* | *[!A-Za-z0-9_]*) false ;;
      {SCHEDULERS_OWN}) [[ ${{!sendoff_name+set}} ]] || export "$sendoff_entry" ;;
      *) export "$sendoff_entry" ;;
    esac || sendoff_others+=("$sendoff_entry")
  done 2>/dev/null
  {become_rank}
  ((${{#sendoff_others[@]}})) || exec "$@"
  # env would take a program whose path has `=` for a variable.
  exec /usr/bin/env -- "${{sendoff_others[@]}}" /bin/bash -c 'exec "$@"' - "$@"
}}

sendoff_other_node() {{
  trap '' {signals}
  local sendoff_host=${{sendoff_hosts[$1]}}
  PATH=${BIN_VARIABLE}:$PATH
  set -- "$sendoff_script" "${{sendoff_place[@]:0:5}}" "$1"
  exec {on_host}
}}

IFS=, read -ra sendoff_hosts <<<"$5"
if ((${{#sendoff_hosts[@]}} != {nodes})); then
  echo "sendoff: the job needs {nodes} node(s) with all of their CPUs, and has got ${{#sendoff_hosts[@]}}; ask for fewer, or choose a parallel environment that gives them"
  sendoff_end 1
fi
for ((sendoff_at = 0; sendoff_at < {each}; sendoff_at++)); do
  sendoff_rank $((sendoff_node * {each} + sendoff_at)) &
  sendoff_pids+=($!)
done
for ((sendoff_at = 1; sendoff_node == 0 && sendoff_at < {nodes}; sendoff_at++)); do
  sendoff_other_node "$sendoff_at" &
  sendoff_pids+=($!)
done

# The first failure ends the job, since the other ranks would wait for ever for one that has died.
((${{#sendoff_pids[@]}} == 1)) || exec {{sendoff_silent}}<> <(:)
while ((${{#sendoff_pids[@]}} > 1)); do
  read -rt 0.1 -u "$sendoff_silent" _
  for sendoff_at in "${{!sendoff_pids[@]}}"; do
    kill -0 "${{sendoff_pids[sendoff_at]}}" 2>/dev/null && continue
    sendoff_reap "$sendoff_at"
    unset 'sendoff_pids[sendoff_at]'
  done
done
for sendoff_at in "${{!sendoff_pids[@]}}"; do
  while kill -0 "${{sendoff_pids[sendoff_at]}}" 2>/dev/null; do wait "${{sendoff_pids[sendoff_at]}}"; done
  sendoff_reap "$sendoff_at"
done
sendoff_end 0
"#
    ))
}
