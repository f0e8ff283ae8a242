package rig

import (
	"fmt"
	"net/http"
	"strings"
)

// ProxyOptions are the parts of a Caddyfile with one cluster and one etcd_proxy site.
type ProxyOptions struct {
	// Endpoints may be empty if Cluster says where the cluster is.
	Endpoints []string
	// Cluster is more lines for the etcd block.
	Cluster string
	// Handler is the lines of the etcd_proxy block.
	Handler string
	// Site is other directives for the proxy's site.
	Site string
	// Global is other global options.
	Global string
	// Sites is further sites.
	Sites string
	// Env is added to Caddy's environment.
	Env []string
	// Binary and GoServer are as in Config.
	Binary   string
	GoServer bool
	// NoWait makes StartProxy return before the proxy is ready.
	NoWait bool
}

// A Proxy is a Caddy that serves the etcd API over h2c.
type Proxy struct {
	*Caddy
	// Addr is the etcd API's host:port.
	Addr string
	// Options are the last that loaded.
	Options ProxyOptions
}

// StartProxy starts a proxy and, unless told not to, waits until it is ready.
func StartProxy(tb TB, options ProxyOptions) *Proxy {
	tb.Helper()
	p := &Proxy{Addr: Addr(tb), Options: options}
	p.Caddy = StartCaddy(tb, options.configAt(p.Addr))
	if !options.NoWait {
		p.WaitReady()
	}
	return p
}

// Ready reports whether /readyz answers 200.
func (p *Proxy) Ready() bool { return site{addr: p.Addr}.answers("/readyz") }

// WaitReady waits until /readyz answers 200.
func (p *Proxy) WaitReady() {
	p.tb.Helper()
	p.await("to be ready", p.Ready)
}

// GetSite returns the status and body of a GET on the proxy's own site.
func (p *Proxy) GetSite(path string) (int, string) {
	p.tb.Helper()
	status, body, err := site{addr: p.Addr}.do(patience, http.MethodGet, path, http.Header{}, "")
	if err != nil {
		p.tb.Fatalf("the proxy's site: %v", err)
	}
	return status, body
}

// Reconfigure reloads the proxy on the same address. It does not wait for readiness.
func (p *Proxy) Reconfigure(options ProxyOptions) error {
	if err := p.Reload(options.configAt(p.Addr)); err != nil {
		return err
	}
	p.Options = options
	return nil
}

// Change reloads the proxy with a change to its options, which must load.
func (p *Proxy) Change(change func(*ProxyOptions)) {
	p.tb.Helper()
	options := p.Options
	change(&options)
	if err := p.Reconfigure(options); err != nil {
		p.tb.Fatalf("%v", err)
	}
}

// AddSite adds an etcd_proxy site with the lines of its block, and returns its address.
func (o *ProxyOptions) AddSite(tb TB, handler string) string {
	tb.Helper()
	addr := Addr(tb)
	o.Sites += fmt.Sprintf("http://:%s {\netcd_proxy {\n%s\n}\n}\n", Port(addr), handler)
	return addr
}

func (o ProxyOptions) configAt(addr string) Config {
	cluster := o.Cluster
	if len(o.Endpoints) > 0 {
		cluster = "endpoints " + strings.Join(o.Endpoints, " ") + "\n" + cluster
	}
	host, port, _ := strings.Cut(addr, ":")
	return Config{
		Global:   fmt.Sprintf("etcd {\n%s\n}\n%s", cluster, o.Global),
		Sites:    fmt.Sprintf("http://:%s {\nbind %s\n%s\netcd_proxy {\n%s\n}\n}\n%s", port, host, o.Site, o.Handler, o.Sites),
		Env:      o.Env,
		Binary:   o.Binary,
		GoServer: o.GoServer,
	}
}
