# @summary Places an approval file, which the daemon acts on at once.
#
# @param content The output of `fwagent diff OLD NEW --print-approval`.
# @param commit The commit that the host must have reached first.
define fwagent::approval (
  String[1]                       $content,
  Pattern[/\A[0-9a-f]{7,40}\z/]   $commit,
) {
  $file = "/etc/fwagent/approvals/${title}.yaml"

  # Exit code 3 says that something waits for a person.
  exec { "fwagent reaches the commit of ${title}":
    command => "/usr/bin/fwagent sync --require-commit ${commit}",
    returns => [0, 3],
    creates => $file,
  }
  -> file { $file:
    content => $content,
    owner   => 'root',
    group   => 'root',
    mode    => '0644',
  }
}
