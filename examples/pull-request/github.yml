# Goes in the rules' repository as .github/workflows/firewall.yml, with check.sh in .github/.
# Set the repository variable FWAGENT_DEB_URL to where you publish the package.
name: firewall
on: pull_request
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      # HEAD is the pull request merged into its base, so HEAD~ is the base.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - name: Install fwagent
        env:
          URL: ${{ vars.FWAGENT_DEB_URL }}
        run: curl -fsSLo /tmp/fwagent.deb "$URL" && sudo dpkg -i /tmp/fwagent.deb
      - name: Check, and show the plan
        run: sh .github/check.sh HEAD~ >>"$GITHUB_STEP_SUMMARY"
