# shellcheck shell=bash disable=SC2154
# Starts OpenPBS inside the namespaces of `cluster`, which reads this file.

prefix=${PBS_PREFIX:?name the folder in which OpenPBS is installed, on a file system that honours setuid}
install -d -o postgres /run/postgresql
mount --mkdir --bind "$dir" /run/lab # the daemons refuse a home below a folder such as /tmp
chmod 4755 "$prefix"/sbin/pbs_{iff,rcp}
for node in n1 n2 n3; do
  printf 'PBS_%s\n' SERVER=n1 "EXEC=$prefix" "HOME=/run/lab/$node" START_{SERVER,SCHED,COMM}=1 START_MOM=0 \
    BATCH_SERVICE_PORT{,_DIS}=21501 MOM_SERVICE_PORT=21502 MANAGER_SERVICE_PORT=21503 DATA_SERVICE_PORT=21507 \
    {LEAF_ROUTERS,COMM_NAME}=n1:21508 SCP=/bin/false >"$dir/$node.conf"
  home=$dir/$node
  install -d "$home"/{aux,{server,sched,comm,mom}_logs}
  install -d -m 1777 "$home"/{spool,undelivered}
  install -d -m 700 "$home/checkpoint"
  install -d -m 751 "$home"/mom_priv{,/jobs}
  install -d -m 750 "$home"/{sched_priv,server_priv{,/accounting,/jobs,/users},{mom,server}_priv/hooks{,/tmp}}
  echo PATH=/bin:/usr/bin >"$home/pbs_environment"
  printf '$%s\n' 'usecp *:/ /' 'clienthost n1' >"$home/mom_priv/config"
done
printf postgres | install -m 600 /dev/stdin "$dir/n1/server_priv/db_user"
for file in dedicated:dedicated_time holidays:holidays resource_group:resource_group sched_config:sched_config; do
  install -m 644 "$prefix/etc/pbs_${file%:*}" "$dir/n1/sched_priv/${file#*:}"
done
sed -i '/^resources:/s/"$/, ngpus, pool"/' "$dir/n1/sched_priv/sched_config"
cp "$dir/n1.conf" /etc/pbs.conf
echo "export PATH=$prefix/bin:$prefix/sbin:\$PATH SENDOFF_IT_STRICT=${STRICT:-}" >"$dir/env"
# shellcheck disable=SC1091
source "$dir/env"

cd "$dir" || exit
PATH=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1):$PATH
PBS_DATA_SERVICE_USER=postgres "$prefix/libexec/pbs_db_utility" install_db
pbs_comm
pbs_sched
pbs_server -t create
wait_for qstat -B
for node in n1 n2 n3; do PBS_CONF_FILE=$dir/$node.conf on "$node" pbs_mom; done

history=True order=RD
[[ -z ${STRICT:-} ]] || history=False order=S
each='queue_type=execution, enabled=true, started=true, kill_delay=10'
qmgr <<CONFIGURATION
create resource ngpus type=long, flag=nh
create resource pool type=string, flag=h
create queue main $each, default_chunk.pool=main
create queue low $each, default_chunk.pool=small, resources_max.walltime=1:00:00
create queue high $each, default_chunk.pool=small, priority=200
set server default_queue=main, scheduling=true, flatuid=true, job_history_enable=$history
set sched preempt_order=$order
create node n1 port=21502
create node n2 port=21502
create node n3 port=21502
set node n1,n2 resources_available.ncpus=64, resources_available.mem=256gb, resources_available.ngpus=4, resources_available.pool=main
set node n3 resources_available.ncpus=1, resources_available.pool=small
CONFIGURATION
are_nodes_up() { [[ $(pbsnodes -a | grep -c 'state = free') == 3 ]]; }
wait_for are_nodes_up
