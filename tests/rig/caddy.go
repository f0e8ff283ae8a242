package rig

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// A Config is a Caddyfile without the options that keep a test to itself.
type Config struct {
	// Global goes inside the global options block. A "servers" or "auto_https"
	// option here replaces the rig's.
	Global string
	// Sites follows that block. A site binds to 127.0.0.1 unless it says otherwise.
	Sites string
	// Env is added to the environment when the process starts; a reload cannot
	// change it.
	Env []string
	// Binary is the Caddy that StartCaddy runs. The default is Binary(tb, "caddy").
	Binary string
	// GoServer leaves out the etcd listener wrapper, as CADDY_ETCD_TEST_SERVER=go does for
	// every Caddy. So does a listener_wrappers option of the config's own.
	GoServer bool
}

// A Caddy is the plugin's build of Caddy, with its own admin address and storage.
type Caddy struct {
	*Process
	// Admin is the admin API's host:port.
	Admin string
	// DataDir is Caddy's data directory, as caddy.AppDataDir reports it.
	DataDir string

	home, binary string

	mu sync.Mutex
	// config is the last one that loaded, and is what the Caddyfile on disk holds.
	config Config
}

// StartCaddy starts Caddy and waits until it has loaded config.
func StartCaddy(tb TB, config Config) *Caddy {
	tb.Helper()
	home := tb.TempDir()
	c := &Caddy{Admin: Addr(tb), DataDir: filepath.Join(home, "data", "caddy"), home: home, binary: config.Binary}
	if c.binary == "" {
		c.binary = Binary(tb, "caddy")
	}
	c.Process = newProcess(tb, "caddy", func() (env, argv []string) {
		return c.environment(), []string{c.binary, "run", "--config", c.configPath()}
	})
	if err := c.save(config); err != nil {
		tb.Fatalf("%v", err)
	}
	c.Restart()
	return c
}

// Restart kills Caddy if it is running, starts it on the last good config, and
// waits until that is loaded.
func (c *Caddy) Restart() {
	c.tb.Helper()
	c.Process.Restart()
	c.await("to load its config", func() bool {
		body, ok := c.admin().probe("/config/")
		return ok && strings.TrimSpace(body) != "null"
	})
}

// Upgrade kills Caddy if it is running, and starts this checkout's build on the same config and data.
func (c *Caddy) Upgrade() {
	c.tb.Helper()
	c.binary = Binary(c.tb, "caddy")
	c.Restart()
}

// Reload loads config through the admin API, even if it is unchanged.
func (c *Caddy) Reload(config Config) error {
	header := http.Header{"Content-Type": {"text/caddyfile"}, "Cache-Control": {"must-revalidate"}}
	status, body, err := c.admin().do(patience, http.MethodPost, "/load", header, c.caddyfile(config))
	if err != nil {
		return fmt.Errorf("reloading Caddy: %w", err)
	}
	// Caddy closes its old listeners in the background, which drops a connection
	// that has just reached one.
	for deadline := time.Now().Add(patience); listensTwice(c.PID()); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			return errors.New("reloading Caddy: its old listeners are still open")
		}
	}
	// Adapter warnings can commit a 200 before the load fails.
	if status != http.StatusOK || strings.Contains(body, `{"error":`) {
		return fmt.Errorf("reloading Caddy: status %d: %s", status, strings.TrimSpace(body))
	}
	return c.save(config)
}

// Metric returns the sum of the samples that match name or name{label="value"}.
func (c *Caddy) Metric(name string) float64 {
	c.tb.Helper()
	return c.admin().metric(c.tb, name)
}

// Get returns the status and body of a GET on the admin API.
func (c *Caddy) Get(path string) (int, string) {
	c.tb.Helper()
	return c.call(http.MethodGet, path)
}

// Post returns the status and body of an empty POST on the admin API.
func (c *Caddy) Post(path string) (int, string) {
	c.tb.Helper()
	return c.call(http.MethodPost, path)
}

func (c *Caddy) call(method, path string) (int, string) {
	c.tb.Helper()
	status, body, err := c.admin().do(patience, method, path, http.Header{}, "")
	if err != nil {
		c.tb.Fatalf("Caddy's admin API: %v", err)
	}
	return status, body
}

func (c *Caddy) admin() site        { return site{addr: c.Admin} }
func (c *Caddy) configPath() string { return filepath.Join(c.home, "Caddyfile") }

func (c *Caddy) environment() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Concat([]string{
		"XDG_DATA_HOME=" + filepath.Dir(c.DataDir),
		"XDG_CONFIG_HOME=" + filepath.Join(c.home, "config"),
	}, c.config.Env)
}

func (c *Caddy) save(config Config) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.config = config
	return os.WriteFile(c.configPath(), []byte(c.caddyfile(config)), 0o600)
}

var (
	serversOption   = regexp.MustCompile(`(?m)^\s*servers\s+\{`)
	autoHTTPSOption = regexp.MustCompile(`(?m)^\s*auto_https\s`)
	autoHTTPSOff    = regexp.MustCompile(`(?m)^\s*auto_https\s+off\b`)
)

func (c *Caddy) caddyfile(config Config) string {
	if autoHTTPSOff.MatchString(config.Global) {
		c.tb.Fatalf("with auto_https off, Caddy ignores skip_install_trust, and would add a root to this machine's trust store")
	}
	// local_certs keeps a site with a public name away from ACME servers.
	lines := []string{"{", "admin " + c.Admin, "default_bind 127.0.0.1", "skip_install_trust", "local_certs"}
	if !autoHTTPSOption.MatchString(config.Global) {
		lines = append(lines, "auto_https disable_redirects")
	}
	global := config.Global
	if !serversOption.MatchString(global) {
		global = "servers {\nprotocols h1 h2 h2c\n}\n" + global
	}
	if !config.GoServer && !OnGoServer() && !strings.Contains(global, "listener_wrappers") {
		global = serversOption.ReplaceAllString(global, "$0\nlistener_wrappers {\netcd\n}")
	}
	return strings.Join(append(lines, global, "}", config.Sites, ""), "\n")
}

// OnGoServer reports whether this run of the tests is without the etcd listener wrapper.
func OnGoServer() bool { return os.Getenv("CADDY_ETCD_TEST_SERVER") == "go" }
