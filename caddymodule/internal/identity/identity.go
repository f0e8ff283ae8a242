// Package identity decides as which etcd user a request acts, from its client certificate.
package identity

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyetcd/caddy-etcd/internal/authtoken"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wildcard"
)

// root can be reached only by a rule that names it.
const root = "root"

// A Rule is one block of the config. With an issuer, As has no user: that is the caller's name.
type Rule struct {
	Names []string
	As    upstream.Identity
}

// Rules are a handler's. A name that is given in full wins over any with a wildcard, and among
// those the first wins.
//
// They sort requests into variants, each of which has a description of all that decided its
// identity. A reload ends the streams of the variants whose description is gone.
type Rules struct {
	exact     map[string]match
	wildcards []match
	variants  []string
}

// The first two variants are of requests that get no identity.
const (
	// uncertified is for those that have a token, or no verified certificate of their own.
	uncertified = iota
	unlisted
)

type match struct {
	name    string
	matches func(name string) bool
	as      upstream.Identity
	variant int
}

// NewRules reads the issuers' files.
func NewRules(rules []Rule) (*Rules, error) {
	rs := &Rules{exact: map[string]match{}, variants: []string{uncertified: "", unlisted: ""}}
	var names []string
	for _, rule := range rules {
		secret := []byte(rule.As.Password)
		if rule.As.Issuer != (upstream.Issuer{}) {
			authority, err := rule.As.Issuer.Load()
			if err != nil {
				return nil, err
			}
			secret = authority.Leaf.Raw
		}
		for _, name := range rule.Names {
			if slices.Contains(names, name) {
				return nil, fmt.Errorf("the name %q is given twice", name)
			}
			names = append(names, name)
			rs.add(name, rule.As, fmt.Sprintf("%q as %q %q %x", name, rule.As.User, rule.As.Issuer, sha256.Sum256(secret)))
		}
	}

	slices.Sort(names)
	rs.variants[unlisted] = fmt.Sprintf("none of %q", names)
	for i, m := range rs.wildcards {
		taken := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return rs.exact[name].name == "" || !m.matches(name) })
		for _, earlier := range rs.wildcards[:i] {
			if mayOverlap(earlier.name, m.name) {
				taken = append(taken, earlier.name)
			}
		}
		rs.variants[m.variant] += fmt.Sprintf(" but for %q", taken)
	}
	return rs, nil
}

func (rs *Rules) add(name string, as upstream.Identity, description string) {
	m := match{name: name, as: as, variant: len(rs.variants)}
	rs.variants = append(rs.variants, description)
	if !wildcard.In(name) {
		rs.exact[name] = m
		return
	}
	m.matches = wildcard.Compile(name)
	rs.wildcards = append(rs.wildcards, m)
}

// mayOverlap reports whether some name matches both wildcards. What is between a first and a last
// star can always be fitted in, so only their ends matter.
func mayOverlap(a, b string) bool {
	startA, startB := a[:strings.Index(a, "*")], b[:strings.Index(b, "*")]
	endA, endB := a[strings.LastIndex(a, "*")+1:], b[strings.LastIndex(b, "*")+1:]
	return (strings.HasPrefix(startA, startB) || strings.HasPrefix(startB, startA)) && (strings.HasSuffix(endA, endB) || strings.HasSuffix(endB, endA))
}

// Variants returns the descriptions, by the numbers that Apply gives.
func (rs *Rules) Variants() []string { return rs.variants }

// A browser sends its certificate with any request that a page makes, even another site's.
var sameOrigin = http.NewCrossOriginProtection()

// actsByCertificate reports whether r is the request of its certificate's holder, and has no token.
func actsByCertificate(r *http.Request) bool {
	return len(authtoken.Headers(r)) == 0 && !upstream.DisownsCertificate(r.Header) && sameOrigin.Check(r) == nil
}

// Apply returns r with its identity, if it has one, and its variant.
func (rs *Rules) Apply(r *http.Request) (_ *http.Request, variant int) {
	if r.TLS == nil || len(r.TLS.VerifiedChains) == 0 || !actsByCertificate(r) {
		return r, uncertified
	}
	name := r.TLS.VerifiedChains[0][0].Subject.CommonName
	m, ok := rs.lookup(name)
	if !ok {
		return r, unlisted
	}
	if m.as.User == "" {
		m.as.User, m.as.ByWildcard = name, m.matches != nil
	}
	return r.WithContext(upstream.WithIdentity(r.Context(), m.as)), m.variant
}

func (rs *Rules) lookup(name string) (match, bool) {
	if m, ok := rs.exact[name]; ok || name == root || name == "" {
		return m, ok
	}
	for _, m := range rs.wildcards {
		if m.matches(name) {
			return m, true
		}
	}
	return match{}, false
}
