package identity

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

func rule(user string, names ...string) Rule {
	return Rule{Names: names, As: upstream.Identity{User: user, Password: "secret"}}
}

// decide returns the user for a name, or "", and the description of its variant.
func decide(rs *Rules, name string) (user, description string) {
	m, ok := rs.lookup(name)
	if !ok {
		return "", rs.variants[unlisted]
	}
	return m.as.User, rs.variants[m.variant]
}

func TestTheClosestRuleWins(t *testing.T) {
	rs, err := NewRules([]Rule{rule("first", "app-*", "a.c", "[x]*"), rule("second", "*"), rule("exact", "app-1")})
	require.NoError(t, err)
	for name, want := range map[string]string{
		"app-1": "exact", "app-2": "first", "app-": "first", "app-a/b\nc": "first", "a.c": "first", "[x]y": "first",
		"abc": "second", "xy": "second", "Root": "second", "root": "", "": "",
	} {
		user, _ := decide(rs, name)
		require.Equal(t, want, user, name)
	}
}

func TestAStreamIsKeptOnlyIfItsUserIsTheSame(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(letters string) (w string) {
		for range 1 + random.IntN(3) {
			w += string(letters[random.IntN(len(letters))])
		}
		return w
	}
	someRule := func() Rule { return rule(word("uv")[:1], word("ab*")) }
	kept := 0
	for range 5000 {
		old := []Rule{someRule(), someRule(), someRule()}
		changed := slices.Insert(slices.Clone(old[random.IntN(2):]), random.IntN(3), someRule())
		before, errBefore := NewRules(old)
		after, errAfter := NewRules(changed)
		if errBefore != nil || errAfter != nil {
			continue // A name came twice.
		}
		name := word("ab")
		if was, description := decide(before, name); slices.Contains(after.Variants(), description) {
			is, _ := decide(after, name)
			require.Equal(t, was, is, "%q, from %v to %v", name, old, changed)
			kept++
		}
	}
	require.Greater(t, kept, 500)
}
