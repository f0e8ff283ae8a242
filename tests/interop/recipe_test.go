//go:build interop

package interop

import (
	"crypto/tls"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A recipe is a page of docs/recipes, whose code blocks a test takes in order. The test
// fails unless it takes them all. They run as written, but for two changes: each address
// becomes one on loopback, and /etc, /var and /run move into temporary directories.
type recipe struct {
	t *testing.T
	// blocks are those that are not taken yet: each is the whole match, the language and the text.
	blocks [][]string
	// root stands for /, on all machines.
	root string
	// addrs has the loopback host:port that stands for each of the page's.
	addrs map[string]string
	env   []string
}

var (
	codeBlock  = regexp.MustCompile("(?ms)^```(\\w+)\n(.*?)^```$")
	address    = regexp.MustCompile(`(\d+\.\d+\.\d+\.\d+)(?::(\d+))?|//:(\d+)`)
	systemPath = regexp.MustCompile(`([\s=])(/etc/|/var/)`)
)

// openRecipe takes the variables that the page tells its reader to set.
func openRecipe(t *testing.T, name string, env ...string) *recipe {
	page, err := os.ReadFile(filepath.Join(rig.Root(t), "docs", "recipes", name))
	require.NoError(t, err)
	r := &recipe{t: t, blocks: codeBlock.FindAllStringSubmatch(string(page), -1), root: t.TempDir(), addrs: map[string]string{}, env: env}
	t.Cleanup(func() {
		if !t.Failed() {
			require.Empty(t, r.blocks, "the test has not run all of %s", name)
		}
	})
	return r
}

// next takes the next code block, which must be in the given language.
func (r *recipe) next(language string) string {
	r.t.Helper()
	require.NotEmpty(r.t, r.blocks, "the page has no more code")
	block := r.blocks[0]
	require.Equal(r.t, language, block[1], block[2])
	r.blocks = r.blocks[1:]
	return block[2]
}

// addr returns what stands for one of the page's host:ports.
func (r *recipe) addr(written string) string {
	if r.addrs[written] == "" {
		r.addrs[written] = rig.Addr(r.t)
	}
	return r.addrs[written]
}

// startEtcd starts the three members that every page has at 10.0.0.1 to 10.0.0.3.
func (r *recipe) startEtcd(options rig.EtcdOptions) *rig.EtcdCluster {
	options.Flags = append([]string{"--bcrypt-cost=4"}, options.Flags...)
	etcd := rig.Cluster(r.t, 3, options)
	for i, member := range etcd.Members {
		r.addrs["10.0.0."+strconv.Itoa(i+1)+":2379"] = member.Addr
	}
	return etcd
}

// provide copies a file to a path at which the page expects it.
func (r *recipe) provide(path, source string) {
	copyFile(r.t, source, filepath.Join(r.root, path))
}

// provideProxyCertificate fills /etc/caddy/pki, and returns the config of a client that trusts it.
func (r *recipe) provideProxyCertificate() *tls.Config {
	ca := rig.NewAuthority(r.t)
	pair := ca.Issue("proxy")
	r.provide("/etc/caddy/pki/ca.crt", ca.File)
	r.provide("/etc/caddy/pki/proxy.crt", pair.Cert)
	r.provide("/etc/caddy/pki/proxy.key", pair.Key)
	return ca.Trusting()
}

func copyFile(t *testing.T, from, to string) {
	content, err := os.ReadFile(from)
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(filepath.Dir(to), 0o700))
	require.NoError(t, os.WriteFile(to, content, 0o700))
}

// adminSocket is what every page has its reader export as CADDY_ADMIN.
const adminSocket = "unix//run/caddy-etcd/admin.sock"

// A machine is one of a recipe's hosts. It has its own ports, working directory, programs
// and Caddy admin address.
type machine struct {
	*recipe
	ip, dir, bin string
	environment  []string
}

func (r *recipe) machine(ip string) *machine {
	m := &machine{recipe: r, ip: ip, dir: r.t.TempDir(), bin: r.t.TempDir()}
	m.install("caddy", rig.Binary(r.t, "caddy"))
	m.install("etcdctl", rig.Binary(r.t, "etcdctl"))
	home := r.t.TempDir()
	m.environment = slices.Concat(r.env, []string{
		"PATH=" + m.bin + ":/usr/bin:/bin", "CADDY_ADMIN=" + m.localized(adminSocket), "XDG_DATA_HOME=" + home, "XDG_CONFIG_HOME=" + home,
	})
	return m
}

func (m *machine) install(name, program string) {
	require.NoError(m.t, os.Symlink(program, filepath.Join(m.bin, name)))
}

// localized makes the two changes to a block. A port on loopback, or without a host, is this machine's.
func (m *machine) localized(block string) string {
	block = address.ReplaceAllStringFunc(block, func(written string) string {
		parts := address.FindStringSubmatch(written)
		host, port, hostlessPort := parts[1], parts[2], parts[3]
		switch {
		case hostlessPort != "":
			return "//:" + rig.Port(m.addr(m.ip+":"+hostlessPort))
		case port == "":
			return "127.0.0.1"
		case host == "127.0.0.1":
			return m.addr(m.ip + ":" + port)
		}
		return m.addr(written)
	})
	block = strings.ReplaceAll(block, "/run/", m.dir+"/run/")
	return systemPath.ReplaceAllString(block, "${1}"+m.root+"${2}")
}

func (m *machine) save(name, block string) {
	if name == "Caddyfile" {
		require.Contains(m.t, block, "admin "+adminSocket, "every local user could open the admin API")
	}
	require.NoError(m.t, os.WriteFile(filepath.Join(m.dir, name), []byte(m.localized(block)), 0o644))
}

// run returns the standard output of a block of commands, which must all succeed.
func (m *machine) run(block string) string {
	m.t.Helper()
	cmd := exec.CommandContext(rig.Bounded(m.t), "bash", "-euo", "pipefail", "-c", m.localized(block))
	var stderr strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = m.dir, m.environment, &stderr
	out, err := cmd.Output()
	require.NoError(m.t, err, "%s\n%s%s", block, out, &stderr)
	return string(out)
}

// start runs a block, and does not wait for its last line. A wrapper is a command to run that line under.
func (m *machine) start(block string, wrapper ...string) *rig.Process {
	last := strings.LastIndex(strings.TrimSpace(block), "\n") + 1
	m.run(block[:last])
	command := block[last:]
	name := strings.Fields(command)[0] + " on " + m.ip
	return rig.Start(m.t, name, m.environment, append(wrapper, "env", "--chdir="+m.dir, "bash", "-c", "exec "+m.localized(command))...)
}

// awaitProxy is for pages that do not tell their reader to wait, as a person is slow enough.
func (m *machine) awaitProxy() {
	m.t.Helper()
	m.run("until caddy etcd status --check; do sleep 0.1; done")
}
