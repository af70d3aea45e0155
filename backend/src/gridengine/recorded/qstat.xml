<?xml version='1.0'?>
<job_info  xmlns:xsd="http://arc.liv.ac.uk/repos/darcs/sge/source/dist/util/resources/schemas/qstat/qstat.xsd">
  <queue_info>
    <job_list state="running">
      <JB_job_number>12</JB_job_number>
      <JAT_prio>0.75000</JAT_prio>
      <JB_name>runs</JB_name>
      <JB_owner>lab</JB_owner>
      <state>r</state>
      <JAT_start_time>2026-12-31T07:47:50</JAT_start_time>
      <queue_name>main@n1</queue_name>
      <slots>1</slots>
    </job_list>
    <job_list state="running">
      <JB_job_number>13</JB_job_number>
      <JAT_prio>0.75000</JAT_prio>
      <JB_name>array</JB_name>
      <JB_owner>lab</JB_owner>
      <state>r</state>
      <JAT_start_time>2026-12-31T07:47:50</JAT_start_time>
      <queue_name>main@n2</queue_name>
      <slots>1</slots>
      <tasks>1</tasks>
    </job_list>
    <job_list state="running">
      <JB_job_number>16</JB_job_number>
      <JAT_prio>0.62500</JAT_prio>
      <JB_name>paused</JB_name>
      <JB_owner>lab</JB_owner>
      <state>S</state>
      <JAT_start_time>2026-12-31T07:47:51</JAT_start_time>
      <queue_name>low@n3</queue_name>
      <slots>1</slots>
    </job_list>
    <job_list state="running">
      <JB_job_number>17</JB_job_number>
      <JAT_prio>0.25000</JAT_prio>
      <JB_name>high</JB_name>
      <JB_owner>lab</JB_owner>
      <state>r</state>
      <JAT_start_time>2026-12-31T07:47:54</JAT_start_time>
      <queue_name>high@n3</queue_name>
      <slots>1</slots>
    </job_list>
  </queue_info>
  <job_info>
    <job_list state="pending">
      <JB_job_number>15</JB_job_number>
      <JAT_prio>0.25000</JAT_prio>
      <JB_name>error</JB_name>
      <JB_owner>lab</JB_owner>
      <state>Eqw</state>
      <JB_submission_time>2026-12-31T07:47:51</JB_submission_time>
      <queue_name></queue_name>
      <slots>1</slots>
    </job_list>
    <job_list state="pending">
      <JB_job_number>13</JB_job_number>
      <JAT_prio>0.00000</JAT_prio>
      <JB_name>array</JB_name>
      <JB_owner>lab</JB_owner>
      <state>qw</state>
      <JB_submission_time>2026-12-31T07:47:50</JB_submission_time>
      <queue_name></queue_name>
      <slots>1</slots>
      <tasks>2-4:1</tasks>
    </job_list>
    <job_list state="pending">
      <JB_job_number>14</JB_job_number>
      <JAT_prio>0.00000</JAT_prio>
      <JB_name>held</JB_name>
      <JB_owner>lab</JB_owner>
      <state>hqw</state>
      <JB_submission_time>2026-12-31T07:47:50</JB_submission_time>
      <queue_name></queue_name>
      <slots>1</slots>
    </job_list>
  </job_info>
</job_info>
