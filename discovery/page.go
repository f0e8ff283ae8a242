package discovery

import (
	"context"
	"crypto/rand"
	_ "embed" // The page's template.
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"
)

// pageWait is how long a request for a changed page is held.
const pageWait = 50 * time.Second

var (
	//go:embed page.html
	pageSource string
	page       = template.Must(template.New("page").Parse(pageSource))

	// shellSafe is what may stand unquoted in a command that people will paste.
	shellSafe = regexp.MustCompile(`^[\w@%+=:,./-]+$`)
)

type pageData struct {
	*token
	Nonce string
	// Version changes whenever the page would.
	Version string
	// Free counts the slots that are still open.
	Free             int
	V3, V2, Discover string
}

func version(t *token) string {
	last := t.mintedAt
	if len(t.Members) > 0 {
		last = t.Members[len(t.Members)-1].Rev
	}
	return fmt.Sprintf("%d.%d.%d", last, len(t.Members), len(t.Refusals))
}

func quoted(word string) string {
	if shellSafe.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

// servePage renders the token. With ?after=<version> it first waits for a change,
// which is how the page keeps itself current.
func (x *exchange) servePage(id string) error {
	t, err := x.registry.load(x.r.Context(), id)
	if err != nil {
		return err
	}
	if seen := x.r.URL.Query().Get("after"); seen == version(t) {
		done, err := x.allowed.wait()
		if err != nil {
			return err
		}
		defer done()
		ctx, cancel := context.WithTimeout(x.r.Context(), pageWait)
		defer cancel()
		err = x.registry.await(ctx, t, func(now *token) bool { t = now; return version(t) != seen })
		if err != nil && !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
	}

	base, err := url.Parse(x.base)
	if err != nil {
		return fmt.Errorf("%w: the Host header is not an address", errInvalid)
	}
	// gRPC has no path prefix and no default port.
	origin, port := base.Scheme+"://"+base.Host, ":80"
	if base.Scheme == "https" {
		port = ":443"
	}
	if base.Port() == "" {
		origin += port
	}
	data := pageData{
		token: t, Nonce: rand.Text(), Version: version(t), Free: t.Size - len(t.Members),
		V3:       "--discovery-token " + t.ID + " --discovery-endpoints " + quoted(origin),
		V2:       "--discovery " + quoted(x.base+"/"+t.ID),
		Discover: "discover " + t.ID + " " + origin,
	}
	if base.Scheme == "https" {
		data.V3 += " --discovery-insecure-transport=false"
	}
	x.w.Header().Set("Content-Security-Policy", fmt.Sprintf(
		"default-src 'none'; script-src 'nonce-%s'; style-src 'nonce-%[1]s'; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'", data.Nonce))
	x.start(http.StatusOK, "text/html; charset=utf-8")
	return page.Execute(x.w, data)
}
