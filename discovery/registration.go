package discovery

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"go.etcd.io/etcd/client/pkg/v3/types"
)

const (
	// maxRegistration bounds a member's "name=peerURL" value, in bytes.
	maxRegistration = 2048
	maxRefusalText  = 200
)

var (
	tokenPattern    = regexp.MustCompile(`^[0-9a-f]{32}$`)
	memberIDPattern = regexp.MustCompile(`^[0-9a-f]{1,16}$`)

	errNoToken  = errors.New("the token is unknown, or has expired")
	errNoMember = errors.New("no member is registered with this ID")
	errInvalid  = errors.New("invalid request")
	errFull     = errors.New("cluster is full")
	errTaken    = errors.New("already registered")
	errClash    = errors.New("duplicate member")
	errLimit    = errors.New("limit reached")
)

// A member is one registration.
type member struct {
	ID string
	// Value is as it was registered; Name and PeerURLs are what it says.
	Value    string
	Name     string
	PeerURLs []string
	// Rev is the revision that wrote it. A registration is never written twice.
	Rev int64
}

// parseMember accepts what etcd's own parser will accept from the registry, so
// that one bad value cannot stop the other members.
func parseMember(id, value string) (member, error) {
	invalid := func(format string, args ...any) (member, error) {
		return member{}, fmt.Errorf("%w: %s", errInvalid, fmt.Sprintf(format, args...))
	}
	switch {
	case !memberIDPattern.MatchString(id):
		return invalid("a member ID is 1 to 16 hex digits, in lower case")
	case len(value) > maxRegistration:
		return invalid("the value has %d bytes, and the limit is %d", len(value), maxRegistration)
	case !utf8.ValidString(value) || strings.ContainsFunc(value, unicode.IsControl):
		return invalid("the value must be UTF-8 text without control characters")
	}
	const form = "the value must be name=peerURL, such as node1=http://10.0.0.1:2380"
	names, err := types.NewURLsMap(value)
	// etcd's v3 client trims the value and its v2 client does not.
	if err != nil || len(names) != 1 || value != strings.TrimSpace(value) {
		return invalid(form)
	}
	m := member{ID: id, Value: value}
	for name, urls := range names {
		m.Name, m.PeerURLs = name, urls.StringSlice()
	}
	if strings.TrimSpace(m.Name) == "" {
		return invalid(form)
	}
	if len(slices.Compact(slices.Clone(m.PeerURLs))) < len(m.PeerURLs) {
		return invalid("the value gives a peer URL twice")
	}
	return m, nil
}

// A token is the state of one bootstrap, as of Rev.
type token struct {
	ID      string
	Size    int
	Expires time.Time
	// Members is in the order of registration, and never longer than Size.
	Members  []member
	Refusals []refusal

	// storedAt is the revision that wrote the size, which for a token that was moved is after mintedAt.
	Rev, mintedAt, storedAt int64
}

// A refusal is a registration that was turned away, kept for the token's page.
type refusal struct {
	At    time.Time `json:"at"`
	Value string    `json:"value"`
	Cause string    `json:"cause"`
}

// clip bounds a caller's text, for the store and the log.
func clip(text string) string {
	if len(text) > maxRefusalText {
		text = text[:maxRefusalText] + "…"
	}
	return strings.ToValidUTF8(text, "?")
}

func (t *token) member(id string) (member, bool) {
	if i := slices.IndexFunc(t.Members, func(m member) bool { return m.ID == id }); i >= 0 {
		return t.Members[i], true
	}
	return member{}, false
}

// since returns the members that registered at rev or later.
func (t *token) since(rev int64) []member {
	return slices.DeleteFunc(slices.Clone(t.Members), func(m member) bool { return m.Rev < rev })
}

// admits says why m cannot be added, or is nil.
func (t *token) admits(m member) error {
	if other, taken := t.member(m.ID); taken {
		return fmt.Errorf("%w: member ID %s, which etcd derives from the peer URL, belongs to %q", errTaken, m.ID, other.Name)
	}
	if len(t.Members) >= t.Size {
		return fmt.Errorf("%w: all %d members have registered", errFull, t.Size)
	}
	for _, other := range t.Members {
		if other.Name == m.Name {
			return fmt.Errorf("%w: the name %q belongs to member %s", errClash, m.Name, other.ID)
		}
		for _, url := range m.PeerURLs {
			if slices.ContainsFunc(other.PeerURLs, func(theirs string) bool { return sameAddress(url, theirs) }) {
				return fmt.Errorf("%w: the peer URL %s belongs to %q", errClash, url, other.Name)
			}
		}
	}
	return nil
}

// sameAddress ignores the scheme: one port cannot serve two members.
func sameAddress(a, b string) bool {
	_, a, _ = strings.Cut(a, ":")
	_, b, _ = strings.Cut(b, ":")
	return strings.EqualFold(a, b)
}
