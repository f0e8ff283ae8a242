package discovery

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/caddyetcd/caddy-etcd/internal/browser"
)

const defaultSize = 3

// An exchange is one HTTP request to the service.
type exchange struct {
	*Service
	w       http.ResponseWriter
	r       *http.Request
	base    string
	allowed *allowance
	// started is whether the headers have been written.
	started bool
}

func (x *exchange) serve() {
	header := x.w.Header()
	header.Set("Cache-Control", "no-store, no-transform")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "no-referrer")
	switch path := strings.TrimSuffix(x.r.URL.Path, "/"); {
	case path == "/new":
		x.inText("mint", x.serveNew)
	case path == "/health":
		x.serveHealth()
	case x.r.Method == http.MethodGet && strings.Count(path, "/") == 1 && x.accepts("text/html"):
		x.inText("page", func() error { return x.servePage(path[1:]) })
	default:
		x.serveV2()
	}
}

func (x *exchange) accepts(mediaType string) bool {
	return strings.Contains(x.r.Header.Get("Accept"), mediaType)
}

func (x *exchange) start(status int, contentType string) {
	if x.started {
		return
	}
	x.started = true
	x.w.Header().Set("Content-Type", contentType)
	if status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable {
		x.w.Header().Set("Retry-After", "5")
	}
	x.w.WriteHeader(status)
}

func (x *exchange) writeText(status int, text string) {
	x.start(status, "text/plain; charset=utf-8")
	_, _ = fmt.Fprint(x.w, text)
}

func (x *exchange) writeJSON(status int, body any) {
	x.start(status, "application/json")
	_ = json.NewEncoder(x.w).Encode(body)
}

// inText runs a route whose errors are for people.
func (x *exchange) inText(operation string, serve func() error) {
	err := x.allowed.request()
	if err == nil {
		err = serve()
	}
	if v, shown := x.finish(x.r.Context(), operation, err); shown != nil && !x.started {
		x.writeText(v.status, shown.Error()+"\n")
	}
}

// serveHealth gives no reason, which would show the cluster's addresses.
func (x *exchange) serveHealth() {
	status, text := http.StatusOK, "ok"
	if x.health() != nil {
		status, text = http.StatusServiceUnavailable, errUnavailable.Error()
	}
	x.writeText(status, text+"\n")
}

func (x *exchange) serveNew() error {
	if m := x.r.Method; m != http.MethodGet && m != http.MethodPut && m != http.MethodPost {
		x.w.Header().Set("Allow", "GET, PUT, POST")
		return errMethod
	}
	// A GET mints too, and any page can make a browser send one.
	if err := browser.CheckOrigin(x.w.Header(), x.r); err != nil {
		return fmt.Errorf("%w: %w", errOrigin, err)
	}
	size, err := x.requestedSize()
	if err == nil {
		err = x.allowed.mint()
	}
	if err != nil {
		return err
	}
	t, err := x.registry.mint(x.r.Context(), size, x.opts.TokenTTL, x.opts.MaxTokens)
	if err != nil {
		return err
	}
	link := x.base + "/" + t.ID
	if !x.accepts("application/json") {
		x.writeText(http.StatusOK, link)
		return nil
	}
	x.writeJSON(http.StatusOK, struct {
		Token   string    `json:"token"`
		Size    int       `json:"size"`
		URL     string    `json:"url"`
		Expires time.Time `json:"expires"`
	}{t.ID, t.Size, link, t.Expires})
	return nil
}

func (x *exchange) requestedSize() (int, error) {
	body, err := x.readForm()
	if err != nil {
		return 0, err
	}
	// A body that is not a form must not quietly give a cluster of the default size.
	params, err := url.ParseQuery(x.r.URL.RawQuery + "&" + body)
	if err != nil || body != "" && !params.Has("size") {
		return 0, fmt.Errorf("%w: give the size as ?size=N", errInvalid)
	}
	if !params.Has("size") {
		return min(defaultSize, x.opts.MaxSize), nil
	}
	size, err := strconv.Atoi(strings.TrimSpace(params.Get("size")))
	if err != nil || size < 1 || size > x.opts.MaxSize || len(params["size"]) > 1 {
		return 0, fmt.Errorf("%w: size must be one whole number from 1 to %d", errInvalid, x.opts.MaxSize)
	}
	return size, nil
}
