# shellcheck shell=bash disable=SC2154,SC2016
# Starts Grid Engine inside the namespaces of `cluster`, which reads this file.

mount -t overlay -o "lowerdir=$unpacked/usr:/usr" none /usr # its paths are compiled in
bin=/usr/lib/gridengine share=/usr/share/gridengine common=$dir/sge/default/common
mkdir -p "$common" "$dir"/sge/{bin,lib,utilbin} "$dir"/spool/{db,execd,qmaster/job_scripts}
for link in bin lib utilbin; do ln -s "$bin" "$dir/sge/$link/lx-$(dpkg --print-architecture)"; done
ln -s "$share/util" "$dir/sge/util"
echo "export SGE_ROOT=$dir/sge SGE_CELL=default SGE_QMASTER_PORT=21520 SGE_EXECD_PORT=21521 PATH=$bin:\$PATH" >"$dir/env"
# shellcheck disable=SC1091
source "$dir/env"

# change FLAG OBJECT NAME=VALUE...: gives qconf the object with these values.
change() {
  local pair edits=()
  for pair in "${@:3}"; do edits+=(-e "s|^${pair%%=*} .*|${pair%%=*} ${pair#*=}|"); done
  sed "${edits[@]}" <<<"$2" >"$dir/object"
  qconf "$1" "$dir/object"
}

echo n1 >"$common/act_qmaster"
sed -e 's/sgeadmin/none/' -e "s|/var/spool/gridengine/spooldb|$dir/spool/db|" -e "s|/var/spool/gridengine|$dir/spool|" \
  -e "s|^binary_path.*|binary_path $dir/sge/bin|" "$share/default-bootstrap" >"$common/bootstrap"
sed -e "s|/var/spool/gridengine|$dir/spool|" -e 's|^mailer.*|mailer /bin/true|' \
  -e 's/^load_report_time.*/load_report_time 00:00:05/' "$share/default-configuration" >"$dir/global"
spoolinit berkeleydb libspoolb "$dir/spool/db" init
spooldefaults configuration "$dir/global"
spooldefaults complexes "$share/util/resources/centry"
spooldefaults usersets "$share/util/resources/usersets"
spooldefaults managers root
sge_qmaster
wait_for qconf -sh
qconf -ah n2,n3,n4
qconf -as n1,n2,n3
change -Msconf "$(qconf -ssconf)" schedule_interval=0:0:1 flush_submit_sec=1 flush_finish_sec=1
change -Mc "$(qconf -sc && echo 'gpu gpu INT <= YES YES 0 0')" 'mem_free=mf MEMORY <= YES YES 0 0'
for environment in smp:'$pe_slots' spread:'$round_robin'; do
  printf '%s\n' "pe_name ${environment%:*}" 'slots 999' {user_lists,xuser_lists,start_proc_args,stop_proc_args,qsort_args}\ NONE \
    "allocation_rule ${environment#*:}" 'control_slaves TRUE' 'job_is_first_task TRUE' 'urgency_slots min' \
    'accounting_summary FALSE' >"$dir/object"
  qconf -Ap "$dir/object"
done
printf '%s\n' 'ckpt_name requeue' 'interface userdefined' {ckpt,migr,restart,clean}_command\ NONE \
  "ckpt_dir $dir" 'signal NONE' 'when xsr' >"$dir/object"
qconf -Ackpt "$dir/object"
for node in "${nodes[@]}"; do
  # A job's processes are found by a group id, and the hosts share a kernel.
  echo "gid_range 6${node#n}000-6${node#n}500" >"$dir/$node"
  qconf -Aconf "$dir/$node"
  on "$node" sge_execd
done

each=('pe_list=smp spread' load_thresholds=NONE ckpt_list=requeue notify=00:00:10 rerun=TRUE tmpdir=/var/tmp)
mkdir /var/tmp/{n1,n2} # one job can be on both
change -Aq "$(qconf -sq)" "${each[@]}" qname=main 'hostlist=n1 n2' slots=64 'tmpdir=/var/tmp/n1,[n2=/var/tmp/n2]'
change -Aq "$(qconf -sq)" "${each[@]}" qname=low hostlist=n3 slots=1 h_rt=1:00:00
change -Aq "$(qconf -sq)" "${each[@]}" qname=high hostlist=n3 slots=1 subordinate_list=low=1
change -Aq "$(qconf -sq)" "${each[@]}" qname=closed hostlist=n4 slots=8
echo '-q main' >"$common/sge_request"
are_nodes_up() { qselect -q main && ! qselect -qs u | grep -q @; }
wait_for are_nodes_up
qconf -dh n4
qconf -aattr exechost complex_values gpu=4,mem_free=256G n1 n2
